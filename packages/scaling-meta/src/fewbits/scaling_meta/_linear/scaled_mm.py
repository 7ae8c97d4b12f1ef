"""Lays out codes and scales as torch's scaled matmul takes them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fewbits.kernels import E8M0, PackedMatrix
from fewbits.kernels._shared.swizzle import swizzled

from .. import _internals
from .._scales.dtypes import QTYPES
from .recipes import EACH_ROW, WHOLE

# For each block shape of the first operand, what M, N and K must be multiples of.
# cuBLAS reads the scales of 1x128 and 1x32 blocks four at a time.
_MULTIPLES = {
    WHOLE: (1, 16, 16),
    EACH_ROW: (1, 16, 16),
    (1, 128): (128, 128, 512),
    (1, 32): (128, 128, 128),
}


def _padded(packed: PackedMatrix, row_multiple: int, col_multiple: int) -> tuple[Tensor, Tensor]:
    scheme, cols, codes, scales, _ = packed
    more_rows, more_cols = -packed.rows % row_multiple, -cols % col_multiple
    if more_rows or more_cols:
        codes = F.pad(codes, (0, more_cols, 0, more_rows))
        height, width = scheme.scales_shape(*codes.shape)
        padding = 0, width - scales.shape[1], 0, height - scales.shape[0]
        scales = F.pad(scales, padding, value=1)
    return codes.view(QTYPES[scheme.element].value), scales


def _laid_out(packed: PackedMatrix, scales: Tensor, second: bool) -> Tensor:
    if packed.scheme.scale == E8M0:
        return swizzled(scales).view(torch.float8_e8m0fnu)
    if packed.scheme.block == WHOLE:
        return scales.view(())
    if packed.scheme.block == EACH_ROW:
        return scales.view(1, -1) if second else scales
    if packed.scheme.block[0] == 1:
        scales = scales.t().contiguous().t()
    return scales.t() if second else scales


def scaled_mm(a: PackedMatrix, b: PackedMatrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """``a @ b.T + bias``."""
    a_rows, b_rows, depth = _MULTIPLES[a.scheme.block]
    (a_codes, a_scales), (b_codes, b_scales) = _padded(a, a_rows, depth), _padded(b, b_rows, depth)
    fused = dtype != torch.float32 and a.scheme.block in (WHOLE, EACH_ROW) and b.rows % b_rows == 0
    if bias is not None and bias.storage_offset():  # cuBLAS needs it aligned
        bias = bias.clone()
    out = _internals.scaled_mm(
        a_codes,
        b_codes.t(),
        _laid_out(a, a_scales, second=False),
        _laid_out(b, b_scales, second=True),
        bias=bias if fused else None,
        out_dtype=dtype,
    )
    if out.shape != (a.rows, b.rows):
        out = out[: a.rows, : b.rows].clone(memory_format=torch.contiguous_format)
    return out if fused or bias is None else out.add_(bias)
