"""``x @ weight`` for a packed weight, which is the input gradient of a linear layer.

Chunks of rows are dequantized and handed to torch's matmul, so no full copy of the weight exists.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._backends import cuda, reference
from .._backends.cuda.matmul import PIECE, holds_scaled_weights
from .._backends.dispatch import Backend
from .._backends.reference.quantization import matmul_dtype
from .._packed import PackedMatrix

# Elements of the weight that a CPU dequantizes at once.
_CPU_PIECE = 1 << 20
# From torch 2.8, a GPU can return the fp32 accumulator of a bf16 matmul.
_HAS_FP32_OUTPUT = "dtype" in torch.ops.aten.mm.overloads()


def transposed_matmul(backend: Backend, x: Tensor, packed: PackedMatrix) -> Tensor:
    """The result in fp32, for a non-empty matrix x."""
    accumulation_dtype = matmul_dtype(x.device) if backend is reference else torch.float32
    total = x.new_zeros((x.shape[0], packed.cols), dtype=accumulation_dtype)
    in_bf16 = (
        backend is cuda
        and _HAS_FP32_OUTPUT
        and x.dtype == torch.bfloat16
        and holds_scaled_weights(torch.bfloat16, packed.scheme)
    )
    divisor = packed.global_scale if in_bf16 else None
    if divisor is not None:  # with it the weights would not be exact in bf16
        packed = packed._replace(global_scale=torch.ones_like(divisor))
    step = max((PIECE if x.is_cuda else _CPU_PIECE) // packed.cols, 1)
    for start in range(0, packed.rows, step):
        part = packed.slice_rows(start, min(start + step, packed.rows))
        weight = x.new_empty((part.rows, part.cols), dtype=x.dtype if in_bf16 else torch.float32)
        backend.dequantize(part, weight)
        if in_bf16:
            with torch.autocast(x.device.type, enabled=False):
                total += torch.mm(x[:, start : start + step], weight, out_dtype=torch.float32)
        else:
            total.addmm_(
                x[:, start : start + step].to(accumulation_dtype), weight.to(accumulation_dtype)
            )
    return total.float() if divisor is None else total.div_(divisor)
