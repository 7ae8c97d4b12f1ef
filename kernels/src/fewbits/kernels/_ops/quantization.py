"""Block quantization of a matrix, and its inverse."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from .._backends.dispatch import backend_for
from .._backends.draw import rounding_draw
from .._backends.training_args import WHOLE
from .._key import Key, Rounding, require_usable_key, rounding_key
from .._packed import PackedMatrix
from .._scheme import Scheme, parse_scheme
from .registry import (
    PACKED_SCHEMA,
    define,
    from_arguments,
    require_kernel_dtype,
    require_matrix,
    to_arguments,
)

Quantized = tuple[Tensor, Tensor, Tensor, Tensor]
_FP32_MAX = torch.finfo(torch.float32).max


def quantize_blocks(
    x: Tensor,
    scheme: Scheme,
    *,
    scales: Literal["absmax", "search"] = "absmax",
    rounding: Rounding = "nearest",
    key: Key | None = None,
    min_amax: float = 0.0,
) -> tuple[PackedMatrix, Tensor]:
    """The packed matrix, and the input's largest magnitude as an fp32 scalar.

    A block that holds NaN or infinity gets a NaN scale and dequantizes to NaN; under a global scale
    every block does. The largest magnitude then is not finite, which is the cheap way to find out.
    ``absmax`` is the format's published rule; ``search`` takes the neighbouring scale with the
    least squared error. ``rounding="stochastic"`` keeps those scales and rounds the elements
    without bias, by the key, row and column; those beyond their block's range still saturate.

    With ``min_amax``, the one scale that covers the whole matrix is chosen as if the largest
    magnitude were at least that, and so is the returned one. That scale is the global scale, or
    else that of a ``(None, None)`` block. Matrices that are given their common amax share it.
    """
    if not isinstance(scheme, Scheme):
        raise TypeError(f"quantize: scheme must be a Scheme (see Scheme.parse), not {scheme!r}.")
    if scales not in ("absmax", "search"):
        raise ValueError(f"quantize: scales must be 'absmax' or 'search', not {scales!r}.")
    options = scheme._spec, scales == "search", rounding_key("quantize", rounding, key)
    codes, block_scales, divisor, amax = _quantize_op(x.detach(), *options, min_amax)
    global_scale = divisor if scheme.has_global_scale else None
    return PackedMatrix(scheme, x.shape[1], codes, block_scales, global_scale), amax


def dequantize_blocks(packed: PackedMatrix, *, dtype: torch.dtype = torch.float32) -> Tensor:
    """The matrix, computed in fp32 and rounded to ``dtype``."""
    values: Tensor = _dequantize_op(dtype, *to_arguments(packed))
    return values


def _allocate_quantize(
    x: Tensor, scheme: str, search: bool, key: Tensor | None = None, min_amax: float = 0.0
) -> Quantized:
    if key is not None:
        require_usable_key("quantize", key, x.device)
    require_matrix("quantize", x)
    parsed = parse_scheme(scheme)
    if not 0 <= min_amax <= _FP32_MAX:
        raise ValueError(
            f"quantize: min_amax must be 0 or more and finite in fp32, not {min_amax}."
        )
    if min_amax > 0 and not (parsed.has_global_scale or parsed.block == WHOLE):
        raise ValueError(
            f"quantize: min_amax needs a scale for the whole matrix, which {parsed} does not have. "
            "Leave it out, or use a scheme such as nvfp4 or fp8-tensor."
        )
    return (
        x.new_empty(parsed.codes_shape(*x.shape), dtype=torch.uint8),
        x.new_empty(parsed.scales_shape(*x.shape), dtype=parsed.scale_dtype),
        x.new_ones((), dtype=torch.float32),
        x.new_full((), abs(min_amax), dtype=torch.float32),  # -0.0 would order above all others
    )


def _quantize(
    x: Tensor, scheme: str, search: bool, key: Tensor | None = None, min_amax: float = 0.0
) -> Quantized:
    codes, scales, global_scale, amax = outputs = _allocate_quantize(
        x, scheme, search, key, min_amax
    )
    if x.numel():
        parsed = parse_scheme(scheme)
        divisor = global_scale if parsed.has_global_scale else None
        out = PackedMatrix(parsed, x.shape[1], codes, scales, divisor)
        backend_for(x).quantize(x.contiguous(), search, out, amax, rounding_draw(key))
    return outputs


def _allocate_dequantize(dtype: torch.dtype, packed: PackedMatrix) -> Tensor:
    require_kernel_dtype("dequantize", "dtype", dtype)
    return packed.codes.new_empty((packed.rows, packed.cols), dtype=dtype)


def run_dequantize(dtype: torch.dtype, packed: PackedMatrix) -> Tensor:
    out = _allocate_dequantize(dtype, packed)
    if out.numel():
        for rows, run in packed._runs():
            backend_for(out).dequantize(run, out if run is packed else out[rows])
    return out


_quantize_op = define(
    "quantize(Tensor x, str scheme, bool search, Tensor? key=None, float min_amax=0.0)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _allocate_quantize,
    _quantize,
)
_dequantize_op = define(
    f"dequantize(ScalarType dtype, {PACKED_SCHEMA}) -> Tensor",
    lambda dtype, *packed: _allocate_dequantize(dtype, from_arguments(*packed)),
    lambda dtype, *packed: run_dequantize(dtype, from_arguments(*packed)),
)
