"""The kernels of training, for callers that are inside an operator of their own.

There the tensors are real and nothing traces them. These functions skip the dispatcher, which
takes longer than a small matrix's kernel. ``cast_fp4`` and ``dequantize`` check no shape either.
"""

from __future__ import annotations

from ._backends.subnormals import keeping_subnormals
from ._backends.training_args import Fp4Cast
from ._ops import casts, fp4, quantization

__all__ = ["Fp4Cast", "cast_fp4", "dequantize", "hadamard_maxima", "maxima"]

maxima = keeping_subnormals(casts.run_maxima)
hadamard_maxima = keeping_subnormals(fp4.run_maxima)
cast_fp4 = keeping_subnormals(fp4.run_cast)
dequantize = keeping_subnormals(quantization.run_dequantize)
