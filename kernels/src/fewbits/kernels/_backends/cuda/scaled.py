"""Rounded inputs on FP8 and FP4 tensor cores, through torch's scaled matmul.

What that accepts depends on torch, CUDA and the GPU, so each kind of call must first pass a trial.
"""

from __future__ import annotations

import math
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _internals
from ..._activations import InputRounding
from ..._packed import PackedMatrix
from ..._shared.swizzle import swizzled
from .. import reference
from . import activations, cublas, driver
from .compiler import CompileError
from .launch import Scaling, ceil_div


class _Format(NamedTuple):
    """The dtypes are names, because older versions of torch lack some."""

    schemes: tuple[str, ...]
    architectures: range
    row_multiple: int
    col_multiple: int
    codes: str = "float8_e4m3fn"
    scales: str = "float32"


_BLACKWELL = range(100, 1000)
_FP4 = "float4_e2m1fn_x2"
# By the name of the activations. cuBLAS reads the scales of blocks four at a time.
_FORMATS = {
    "fp8": _Format(("fp8", "fp8-tensor"), range(89, 1000), 16, 16),
    "fp8-block": _Format(("fp8-block",), range(90, 91), 128, 512),
    "mxfp8": _Format(("mxfp8",), _BLACKWELL, 16, 128, scales="float8_e8m0fnu"),
    "mxfp4": _Format(("mxfp4",), _BLACKWELL, 16, 128, _FP4, "float8_e8m0fnu"),
    "nvfp4": _Format(("nvfp4",), _BLACKWELL, 16, 64, _FP4, "float8_e4m3fn"),
}
_passed: dict[tuple[object, ...], bool] = {}


def serves(x: Tensor, packed: PackedMatrix, bias: Tensor | None, name: str) -> bool:
    """The first call of a kind waits for its trial, or is refused if a graph is being captured."""
    gpu, form = driver.gpu_of(x.device), _FORMATS.get(name)
    if (
        form is None
        or len(x) <= gpu.tuning.wide_tokens
        or x.dtype == torch.float32
        or gpu.arch not in form.architectures
        or str(packed.scheme) not in form.schemes
        or packed.rows % form.row_multiple
        or packed.cols % form.col_multiple
        or any(part.data_ptr() % 16 for part in (packed.codes, packed.scales))
        or (name == "mxfp4" and (bias is not None or x.dtype != torch.bfloat16))
        or (name == "fp8" and bias is not None and (bias.dtype != x.dtype or bias.data_ptr() % 16))
    ):
        return False
    kind = x.device, gpu.arch, x.dtype, packed.scheme, name, bias is None
    if kind not in _passed and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        failure = _trial_failure(x, packed, bias, name)
        _passed[kind] = failure is None
        if failure:
            warnings.warn(
                f"fewbits multiplies {name} activations of a {x.dtype} model on {x.device}'s "
                f"16-bit tensor cores, which is slower, because torch's scaled matmul {failure}.",
                stacklevel=2,
            )
    return _passed.get(kind, False)


def linear(
    x: Tensor, packed: PackedMatrix, bias: Tensor | None, out: Tensor, rounding: InputRounding
) -> None:
    name = rounding.activations
    codes, scales = (getattr(torch, dtype) for dtype in _FORMATS[name][-2:])
    # With block scales, cuBLAS wants whole tiles. What the extra rows hold reaches no output.
    rounded = activations.as_codes(
        x, rounding, len(x) if name == "fp8" else ceil_div(len(x), 128) * 128
    )
    assert rounded.factors is not None
    if name == "fp8":
        row_scales = packed.scales.view(1, -1).expand(1, packed.rows).contiguous()
        operands = rounded.values.view(codes), packed.codes.view(codes).T
        _internals.scaled_mm(
            *operands, rounded.factors, row_scales, bias=bias, out_dtype=out.dtype, out=out
        )
        return
    side = math.isqrt(cublas.WORKSPACE_BYTES // 4)  # of square sums that fill it
    for rows in cublas.pieces(packed.rows, 4 * min(len(rounded.values), side)):
        part = packed.slice_rows(rows.start, rows.stop)
        right = part.scales.T if rounded.scales is None else swizzled(part.scales).view(scales)
        for tokens in cublas.pieces(len(rounded.values), 4 * part.rows):
            factors = rounded.factors[tokens]
            if rounded.scales is None:
                left, after, weight = factors.T.contiguous().T, None, None
            else:
                left = swizzled(rounded.scales[tokens]).view(scales)
                after, weight = factors, (packed, Scaling.OPERAND)
            operands = rounded.values[tokens].view(codes), part.codes.view(codes).T
            if name == "mxfp4":
                sums = _mxfp4_sums(*operands, left, right)
            else:
                sums = _internals.scaled_mm(*operands, left, right, out_dtype=torch.float32)
            cublas.finish(sums[None], after, weight, bias, out[tokens], rows.start)
            del sums


def _mxfp4_sums(a: Tensor, b: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Only the newer function has this kernel, and only in bf16, so nothing may be added later."""
    kind, swizzle = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4
    return F.scaled_mm(a, b, left, kind, right, kind, swizzle, swizzle, output_dtype=torch.bfloat16)


def _trial_failure(like: Tensor, real: PackedMatrix, bias: Tensor | None, name: str) -> str | None:
    """Multiplies positive matrices whose scales vary along both sides, so a wrong layout shows.

    FP8 tensor cores truncate to 13 bits, at most three times for each term that is not zero. With
    16 such terms and two roundings to bf16, the error stays below the tolerance of 2^-6.
    """
    scheme, generator, (tokens, rows, cols) = real.scheme, torch.Generator(), (150, 384, 1024)

    def draw(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device="cpu").to(like.device)

    place = torch.arange(cols, device=like.device) + draw(0, 64, tokens, 1)
    x = (draw(1, 200, tokens, cols) << draw(0, 4, tokens, 1)) * (place % 64 == 0) / 2048
    codes = draw(0x20, 0x58, *scheme.codes_shape(rows, cols)).byte() & 0x77
    scales = draw(0, 7, *scheme.scales_shape(rows, cols))
    if scheme.scale is torch.float32:
        scales = 1.3 ** scales.float()
    else:
        scales = (0x30 + 3 * scales if scheme.has_global_scale else 124 + scales).byte()
    divisor = like.new_full((), 3, dtype=torch.float32) if scheme.has_global_scale else None
    bias = None if bias is None else draw(0, 9, rows).to(like.dtype)
    arguments = x.to(like.dtype), PackedMatrix(scheme, cols, codes, scales, divisor), bias
    actual, expected = like.new_empty(2, tokens, rows)
    reference.rounded_linear(*arguments, expected, InputRounding(name))
    try:
        linear(*arguments, actual, InputRounding(name))
    except (torch.OutOfMemoryError, CompileError):
        raise
    except (AttributeError, RuntimeError, ValueError) as error:
        return f"refuses them ({str(error).splitlines()[0]})"
    is_close = torch.allclose(actual.float(), expected.float(), rtol=2**-6, atol=0)
    return None if is_close else "gave a wrong product in a trial"
