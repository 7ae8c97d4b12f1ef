"""x times a packed matrix, summed over its rows: the input gradient of the linear.

Runs of rows are dequantized and handed to torch's product, so the weight is never expanded whole.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._backends import cuda, reference
from .._backends.cuda.matmul import PIECE, holds_scaled_weights
from .._backends.dispatch import Backend
from .._packed import PackedMatrix

# Weights that a CPU expands at once.
_CPU_PIECE = 1 << 20
# From torch 2.8, a GPU can return the fp32 sums of a bf16 product.
_HAS_WIDE_SUMS = "dtype" in torch.ops.aten.mm.overloads()


def transposed_sums(backend: Backend, x: Tensor, packed: PackedMatrix) -> Tensor:
    """The fp32 product, for a non-empty matrix x."""
    wide = reference.matmul_dtype(x.device) if backend is reference else torch.float32
    sums = x.new_zeros((x.shape[0], packed.cols), dtype=wide)
    narrow = (
        backend is cuda
        and _HAS_WIDE_SUMS
        and x.dtype == torch.bfloat16
        and holds_scaled_weights(torch.bfloat16, packed.scheme)
    )
    divisor = packed.global_scale if narrow else None
    if divisor is not None:  # with it the weights would not be exact in bf16
        packed = packed._replace(global_scale=torch.ones_like(divisor))
    step = max((PIECE if x.is_cuda else _CPU_PIECE) // packed.cols, 1)
    for start in range(0, packed.rows, step):
        part = packed.slice_rows(start, min(start + step, packed.rows))
        weight = x.new_empty((part.rows, part.cols), dtype=x.dtype if narrow else torch.float32)
        backend.dequantize(part, weight)
        if narrow:
            with torch.autocast(x.device.type, enabled=False):
                sums += torch.mm(x[:, start : start + step], weight, out_dtype=torch.float32)
        else:
            sums.addmm_(x[:, start : start + step].to(wide), weight.to(wide))
    return sums.float() if divisor is None else sums.div_(divisor)
