"""The rounding of a matmul's input in plain PyTorch: the specification of ``activations=``.

Each rule takes the fp32 magnitudes of blocks, and gives their rounded values.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..._activations import INT8_BLOCK, InputRounding
from ..._formats import E2M1, E4M3, FloatFormat
from ..._scheme import WHOLE_AXIS, parse_scheme
from . import codec
from .quantization import LARGEST_AMAX, blocked, global_scale_for
from .streams import PIECE

_INT8_MAX = 127.0
_FP32 = torch.finfo(torch.float32)
_NVFP4 = parse_scheme("nvfp4")


def _absmax_scale(magnitude: Tensor, largest: float) -> Tensor:
    amax = magnitude.amax(-1, keepdim=True).clamp(max=LARGEST_AMAX)
    return (amax / amax.new_full((), largest)).clamp(min=_FP32.smallest_normal)


def _on_grid(magnitude: Tensor, scale: Tensor, element: FloatFormat) -> Tensor:
    return codec.round_magnitude((magnitude / scale).nan_to_num(0.0), element)[0] * scale


def _int8(magnitude: Tensor, _: Tensor | None) -> Tensor:
    scale = _absmax_scale(magnitude, _INT8_MAX)
    return torch.round(magnitude / scale) * scale


def _fp8(magnitude: Tensor, scale: Tensor | None) -> Tensor:
    return _on_grid(magnitude, _absmax_scale(magnitude, E4M3.max) if scale is None else scale, E4M3)


def _nvfp4(magnitude: Tensor, global_scale: Tensor | None) -> Tensor:
    """Unlike a weight's, a block's scale may round to zero, and then the block is zero."""
    if global_scale is None:
        global_scale = global_scale_for(magnitude.amax((1, 2), keepdim=True), _NVFP4)
    wanted = (_absmax_scale(magnitude, E2M1.max) * global_scale).nan_to_num(0.0)
    return _on_grid(magnitude, codec.round_magnitude(wanted, E4M3)[0] / global_scale, E2M1)


def _mx(element: FloatFormat, magnitude: Tensor, _: Tensor | None) -> Tensor:
    """As in compressed-tensors and vLLM, a maximum from 1.75 * 2^n up counts as 2^(n + 1)."""
    bits = magnitude.amax(-1, keepdim=True).nan_to_num(0.0).view(torch.int32)
    exponent = (((bits + (1 << 21)) >> 23) - 127).clamp(max=127) - element._max_exponent
    return _on_grid(magnitude, codec.power_of_two(exponent.clamp(min=-126)), element)


_RULES: dict[str, tuple[Callable[[Tensor, Tensor | None], Tensor], int]] = {
    "int8": (_int8, INT8_BLOCK),
    "fp8": (_fp8, WHOLE_AXIS),
    "fp8-block": (_fp8, parse_scheme("fp8-block")._sides[1]),
    "nvfp4": (_nvfp4, _NVFP4._sides[1]),
    **{
        str(scheme): (partial(_mx, scheme.element), scheme._sides[1])
        for scheme in map(parse_scheme, ("mxfp4", "mxfp8"))
    },
}


def round_input(x: Tensor, rounding: InputRounding, out: Tensor) -> None:
    """``out`` is fp32. A row that is not finite becomes all NaN."""
    (rule, width), scale, cols = _RULES[rounding.activations], rounding.input_scale, x.shape[-1]
    if scale is not None:
        scale = torch.where((scale > 0) & scale.isfinite(), scale, torch.nan)
    step = max(PIECE // cols, 1)
    pieces = zip(x.reshape(-1, cols).split(step), out.view(-1, cols).split(step), strict=True)
    for rows, target in pieces:
        magnitude = blocked(rows, width).abs()
        torch.copysign(rule(magnitude, scale).flatten(1)[:, :cols], rows, out=target)
        target.masked_fill_(~magnitude.amax((1, 2)).isfinite()[:, None], torch.nan)
