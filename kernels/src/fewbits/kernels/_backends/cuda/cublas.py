"""Matmuls of many tokens, for which pieces of the weight are dequantized and handed to torch.

Its tensor cores get only exact operands and return fp32 sums, so a result is still rounded once.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._packed import PackedMatrix
from ..._scheme import Scheme
from ..structs import DTYPE_IDS, describe_scheme
from . import driver
from .activations import Input
from .codec import dequantize
from .launch import FINISH_SUMS, Config, Launch, Scaling, ceil_div, is_aligned
from .tiles import Operands, holds_scaled_weights

# Bounds a dequantized piece of the weight, and also the fp32 sums that belong to it.
WORKSPACE_BYTES = 64 << 20
# From torch 2.8, a GPU can return the fp32 accumulators of a 16-bit matmul.
_HAS_FP32_OUTPUT = "dtype" in torch.ops.aten.mm.overloads()


def fp32_sums(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return torch.mm(a, b, out_dtype=torch.float32)


def _has_fp32_sums(dtype: torch.dtype) -> bool:
    return _HAS_FP32_OUTPUT and not (
        dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    )


def pieces(count: int, bytes_each: int) -> Iterator[slice]:
    """Nearly equal ranges that fit the workspace, of whole tiles of 128 if it holds one."""
    most = max(WORKSPACE_BYTES // bytes_each, 1)
    unit = 128 if most >= 128 else 1
    step = ceil_div(ceil_div(count, unit), ceil_div(count, most // unit * unit)) * unit
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _dequantized(packed: PackedMatrix, rows: slice, dtype: torch.dtype, planes: int = 1) -> Tensor:
    weight = packed.codes.new_empty(planes * (rows.stop - rows.start), packed.cols, dtype=dtype)
    dequantize(packed.slice_rows(rows.start, rows.stop), weight)
    return weight


def _unscaled(packed: PackedMatrix, scaling: Scaling) -> PackedMatrix:
    """Without the scales that are applied to the sums, since 16 bits would not hold the values."""
    if scaling == Scaling.EACH_ROW:
        one = packed.codes.new_ones(1, 1, dtype=torch.float32)
        return PackedMatrix(Scheme(packed.scheme.element, (None, None)), *packed[1:3], one)
    divisor = packed.global_scale
    return packed if divisor is None else packed._replace(global_scale=torch.ones_like(divisor))


def finish(
    sums: Tensor,
    factors: Tensor | None,
    weight: tuple[PackedMatrix, Scaling] | None,
    bias: Tensor | None,
    out: Tensor,
    first_row: int = 0,
) -> None:
    """Adds ``sums`` along the first axis, scales them, and fills ``out`` from ``first_row`` on.

    ``weight`` is given if its scales for whole rows have not been applied.
    """
    gpu, (splits, _, rows), (tokens, out_rows) = driver.gpu_of(out.device), sums.shape, out.shape
    packed, scaling = weight or (None, Scaling.OPERAND)
    scheme = describe_scheme("fp8" if packed is None else packed.scheme._spec)
    aligned = is_aligned(rows | first_row | out_rows, sums, out)
    config = Config(scheme, gpu.arch, sums.dtype, aligned, scaling=scaling, output=out.dtype)
    launch = Launch(FINISH_SUMS, config, gpu.grid(tokens * ceil_div(rows, 8)))
    scales = (None, None) if packed is None else packed[3:]
    sizes = splits, tokens, rows, first_row, out_rows, 0 if bias is None else DTYPE_IDS[bias.dtype]
    driver.run(launch, out.device, sums, bias, out, factors, *scales, *sizes)


def takes(x: Input, operands: Operands) -> bool:
    """It cannot scale a sum on the way, and takes no input in two parts."""
    return (
        operands.scaling != Scaling.EACH_STEP
        and x.activations != "fp8-block"
        and x.values.dtype == operands.dtype
        and _has_fp32_sums(operands.dtype)
    )


def linear(
    x: Input, packed: PackedMatrix, operands: Operands, bias: Tensor | None, out: Tensor
) -> None:
    unscaled = _unscaled(packed, operands.scaling)
    for rows in pieces(packed.rows, 2 * packed.cols):
        weight = _dequantized(unscaled, rows, operands.dtype)
        for tokens in pieces(len(out), 4 * len(weight)):
            sums = fp32_sums(x.values[tokens, : packed.cols], weight.T)
            factors = None if x.factors is None else x.factors[tokens]
            finish(sums[None], factors, (packed, operands.scaling), bias, out[tokens], rows.start)
            del sums
        del weight


def linear_in_fp32(x: Tensor, packed: PackedMatrix, bias: Tensor | None, out: Tensor) -> None:
    wide = x.float()
    for rows in pieces(packed.rows, 4 * max(packed.cols, len(x))):
        addend = None if bias is None else bias[rows].float()
        with torch.autocast(x.device.type, enabled=False):
            out[:, rows] = F.linear(wide, _dequantized(packed, rows, torch.float32), addend)


def transposed(x: Tensor, packed: PackedMatrix) -> Tensor | None:
    """``x @ weight`` in fp32, or None where tensor cores cannot take it.

    Scales lie along the sums here, so they must be part of the operand. A weight that then needs
    fp32 is the sum of three bf16 planes, and an fp16 input that meets bf16 is the sum of two.
    """
    if x.dtype == torch.float32 or not _has_fp32_sums(x.dtype):
        return None
    scheme, planes = packed.scheme, 1
    dtype = x.dtype if holds_scaled_weights(x.dtype, scheme) else torch.bfloat16
    if holds_scaled_weights(dtype, scheme):
        divisor, packed = packed.global_scale, _unscaled(packed, Scaling.OPERAND)
    else:
        divisor, planes = None, 3
    parts = [x.to(dtype)]
    if dtype != x.dtype:
        parts.append((x - parts[0]).nan_to_num_(0.0).to(dtype))  # infinity has no rest
    total = None
    for rows in pieces(packed.rows, 2 * planes * packed.cols):
        weight = _dequantized(packed, rows, dtype, planes)
        for part in parts:
            left = part[:, rows] if planes == 1 else part[:, rows].repeat(1, planes)
            sums = fp32_sums(left, weight)
            total = sums if total is None else total.add_(sums)
            del sums
        del weight
    return total if total is None or divisor is None else total.div_(divisor)
