"""Lays out codes and scales as torch's scaled matmul takes them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fewbits.kernels import E2M1, E4M3, E8M0, PackedMatrix, Scheme
from fewbits.kernels._shared.blackwell import mxfp4_matmul, swizzled

from .. import _internals
from .._scales.dtypes import QTYPES
from .recipes import EACH_ROW, WHOLE

# For each block shape of the first operand, what M, N and K must be multiples of.
# cuBLAS reads the scales of such blocks four at a time.
_MULTIPLES = {
    WHOLE: (1, 16, 16),
    EACH_ROW: (1, 16, 16),
    (1, 128): (128, 128, 512),
    (1, 32): (128, 128, 128),
    (1, 16): (128, 128, 64),
}


def _padded(packed: PackedMatrix, row_multiple: int, col_multiple: int) -> tuple[Tensor, Tensor]:
    scheme, cols, codes, scales, _ = packed
    if scheme.element == E2M1 and (side := scheme.block[0] or 1) > 1:  # a scale for each row
        scales = scales.repeat_interleave(side, 0)[: packed.rows]
        scheme = Scheme(E2M1, side, scheme.scale)
    shape = packed.rows + -packed.rows % row_multiple, cols + -cols % col_multiple
    if shape != (packed.rows, cols):
        codes = _grown(codes, scheme.codes_shape(*shape), 0)
        scales = _grown(scales, scheme.scales_shape(*shape), 1)
    dtype = torch.float4_e2m1fn_x2 if scheme.element == E2M1 else QTYPES[scheme.element].value
    return codes.view(dtype), scales


def _grown(matrix: Tensor, shape: tuple[int, int], value: int) -> Tensor:
    return F.pad(matrix, (0, shape[1] - matrix.shape[1], 0, shape[0] - len(matrix)), value=value)


def _laid_out(packed: PackedMatrix, scales: Tensor, second: bool) -> Tensor:
    if packed.scheme.scale == E8M0:
        return swizzled(scales).view(torch.float8_e8m0fnu)
    if packed.scheme.scale == E4M3:
        return swizzled(scales).view(torch.float8_e4m3fn)
    if packed.scheme.block == WHOLE:
        return scales.view(())
    if packed.scheme.block == EACH_ROW:
        return scales.view(1, -1) if second else scales
    if packed.scheme.block[0] == 1:
        scales = scales.t().contiguous().t()
    return scales.t() if second else scales


def scaled_mm(a: PackedMatrix, b: PackedMatrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """``a @ b.T + bias``. For mxfp4, ``dtype`` must be bf16."""
    a_rows, b_rows, depth = _MULTIPLES[a.scheme.block]
    (a_codes, a_scales), (b_codes, b_scales) = _padded(a, a_rows, depth), _padded(b, b_rows, depth)
    fused = dtype != torch.float32 and a.scheme.block in (WHOLE, EACH_ROW) and b.rows % b_rows == 0
    if bias is not None and bias.storage_offset():  # cuBLAS needs it aligned
        bias = bias.clone()
    operands = (
        a_codes,
        b_codes.t(),
        _laid_out(a, a_scales, second=False),
        _laid_out(b, b_scales, second=True),
    )
    if a.global_scale is not None and b.global_scale is not None:
        sums = _internals.scaled_mm(*operands, out_dtype=torch.float32)[: a.rows, : b.rows]
        sums = sums * (a.global_scale.reciprocal() / b.global_scale)
        return (sums if bias is None else sums.add_(bias)).to(dtype)
    if a.scheme.element == E2M1:
        out = mxfp4_matmul(*operands)
    else:
        out = _internals.scaled_mm(*operands, bias=bias if fused else None, out_dtype=dtype)
    if out.shape != (a.rows, b.rows):
        out = out[: a.rows, : b.rows].clone(memory_format=torch.contiguous_format)
    return out if fused or bias is None else out.add_(bias)
