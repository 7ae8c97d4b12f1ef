"""A matmul of bf16 operands with an fp32 result, which torch offers on GPUs only.

The MKL inside torch has one. With AMX it is several times as fast as a matmul in fp32.
"""

from __future__ import annotations

import functools
from ctypes import CDLL, POINTER, c_char_p, c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from .. import _internals

_INT, _FLOAT = POINTER(c_int64), POINTER(c_float)
_CACHED_BYTES = 1 << 20  # half of a core's L2 cache


@functools.cache
def gemm() -> Any:
    """MKL's function, or None without it or without AMX."""
    if not _internals.cpu_has_amx():
        return None
    function = getattr(CDLL(_internals.TORCH_LIBRARY), "gemm_bf16bf16f32_64", None)
    if function is not None:
        matrix = c_void_p, _INT
        function.argtypes = *[c_char_p] * 2, *[_INT] * 3, _FLOAT, *matrix, *matrix, _FLOAT, *matrix
        function.restype = None
    return function


def _by_columns(x: Tensor) -> tuple[Tensor, bytes, c_int64]:
    """How BLAS reads ``x.T``: the memory, whether to transpose it, and its leading dimension."""
    if x.is_contiguous():
        return x, b"N", c_int64(x.shape[1] or 1)
    return x.t().contiguous(), b"T", c_int64(x.shape[0])


def multiply(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, factor: float) -> None:
    """Writes ``factor * a @ b + bias`` to ``out``, which is contiguous and in fp32."""
    fits = a.ndim == b.ndim == 2 and (a.shape[1], *out.shape) == (len(b), len(a), b.shape[1])
    typed = a.dtype == b.dtype == torch.bfloat16 and out.dtype == torch.float32
    if not (fits and typed and out.is_contiguous() and a.is_cpu and b.is_cpu and out.is_cpu):
        forms = (f"{t.dtype} of shape {tuple(t.shape)} on {t.device}" for t in (a, b, out))
        raise RuntimeError(
            "A matmul on AMX needs two bf16 matrices that can be multiplied and a contiguous fp32 "
            f"one for their product, all on the CPU, not {', '.join(forms)}."
        )
    if bias is not None:
        out.copy_(bias)
    elif out.nbytes <= _CACHED_BYTES:
        out.zero_()  # fetches it: AMX's stores to uncached memory take longer than the products
    (first, first_form, first_step), (second, second_form, second_step) = map(_by_columns, (b, a))
    cols, rows, depth = map(c_int64, (b.shape[1], *a.shape))
    operands = first.data_ptr(), first_step, second.data_ptr(), second_step
    result = c_float(bias is not None), out.data_ptr(), c_int64(b.shape[1] or 1)
    gemm()(first_form, second_form, cols, rows, depth, c_float(factor), *operands, *result)
