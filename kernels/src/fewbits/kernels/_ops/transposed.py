"""``x @ weight`` for a packed weight, which is the input gradient of a linear layer.

Chunks of rows are dequantized and handed to torch's matmul, so no full copy of the weight exists.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._backends import cuda, reference
from .._backends.dispatch import Backend
from .._backends.reference.quantization import matmul_dtype
from .._packed import PackedMatrix

# Elements of the weight that are dequantized at once.
_CPU_PIECE, _GPU_PIECE = 1 << 20, 1 << 23


def transposed_matmul(backend: Backend, x: Tensor, packed: PackedMatrix) -> Tensor:
    """The result in fp32, for a non-empty matrix x."""
    if backend is cuda and (sums := cuda.transposed_matmul(x, packed)) is not None:
        return sums
    dtype = matmul_dtype(x.device) if backend is reference else torch.float32
    total = x.new_zeros((x.shape[0], packed.cols), dtype=dtype)
    step = max((_GPU_PIECE if x.is_cuda else _CPU_PIECE) // packed.cols, 1)
    for start in range(0, packed.rows, step):
        part = packed.slice_rows(start, min(start + step, packed.rows))
        weight = x.new_empty((part.rows, part.cols), dtype=torch.float32)
        backend.dequantize(part, weight)
        total.addmm_(x[:, start : start + step].to(dtype), weight.to(dtype))
    return total.float()
