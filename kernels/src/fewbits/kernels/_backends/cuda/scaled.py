"""Rounded inputs on FP8 and FP4 tensor cores, through torch's scaled matmul.

What that accepts depends on torch, CUDA and the GPU, so each kind of call must first pass a trial.
The host does not wait for its verdict. Until that has arrived, the GPU chooses between the results.
"""

from __future__ import annotations

import ctypes
import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _internals
from ..._activations import InputRounding
from ..._packed import PackedMatrix
from ..._scheme import Scheme
from ..._shared.blackwell import mxfp4_matmul, swizzled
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


class _Kind(NamedTuple):
    """The calls that one trial stands for."""

    device: torch.device
    arch: int
    dtype: torch.dtype
    scheme: Scheme
    activations: str
    has_bias: bool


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
_passed: dict[_Kind, bool] = {}
# Verdicts in host memory, which the GPU will set to 0 or 1.
_awaited: dict[_Kind, Tensor] = {}
_NOT_YET = -1


def serves(x: Tensor, packed: PackedMatrix, bias: Tensor | None, name: str) -> bool | Tensor:
    """A tensor if only the GPU knows yet. While a graph is being captured, no trial begins."""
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
    kind = _Kind(x.device, gpu.arch, x.dtype, packed.scheme, name, bias is not None)
    if (
        kind not in _passed
        and kind in _awaited
        and (arrived := _arrived(_awaited[kind])) != _NOT_YET
    ):
        _decide(kind, None if arrived else "gave a wrong product in a trial")
    if kind in _passed or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return _passed.get(kind, False)
    # Until then each call has its own trial, since it may be on another stream.
    verdict = _trial(x, packed, bias, name)
    if isinstance(verdict, str):
        _decide(kind, f"refuses them ({verdict})")
        return False
    if kind not in _awaited:
        _awaited[kind] = _sent_to_host(verdict)
    return verdict


def _sent_to_host(verdict: Tensor) -> Tensor:
    place = torch.full((), _NOT_YET, dtype=torch.int32, device="cpu")
    return (place.pin_memory() if verdict.is_cuda else place).copy_(
        verdict.int(), non_blocking=True
    )


def _arrived(place: Tensor) -> int:
    return ctypes.c_int32.from_address(place.data_ptr()).value


def _decide(kind: _Kind, failure: str | None) -> None:
    is_new, _passed[kind] = kind not in _passed, failure is None
    if failure and is_new:
        warnings.warn(
            f"fewbits multiplies {kind.activations} activations of a {kind.dtype} model on "
            f"{kind.device}'s 16-bit tensor cores, which is slower, because torch's scaled matmul "
            f"{failure}.",
            stacklevel=2,
        )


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
                sums = mxfp4_matmul(*operands, left, right)  # in bf16, so nothing may be added
            else:
                sums = _internals.scaled_mm(*operands, left, right, out_dtype=torch.float32)
            cublas.finish(sums[None], after, weight, bias, out[tokens], rows.start)
            del sums


def _trial(like: Tensor, real: PackedMatrix, bias: Tensor | None, name: str) -> Tensor | str:
    """Whether a small product is right, on the device, or the words with which torch refuses it.

    Its matrices are positive, and their scales vary along both sides, so a wrong layout shows.
    FP8 tensor cores truncate to 13 bits, at most three times for each term that is not zero. With
    16 such terms and two roundings to bf16, the error stays below the tolerance of 2^-6.
    """
    scheme, (tokens, rows, cols) = real.scheme, (150, 384, 1024)
    generator = torch.Generator(like.device).manual_seed(0)

    def draw(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device=like.device)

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
        return str(error).partition("\n")[0]
    return torch.le((actual.float() - expected).abs(), 2**-6 * expected.float()).all()
