"""Quantizes one tensor."""

from __future__ import annotations

import math
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fewbits.kernels import Key, PackedMatrix, Scheme, dequantize_blocks, quantize_blocks

from . import ops  # noqa: F401 (registers the ops that work on packed tensors)
from .quantized import KERNEL_DTYPES, QuantizedTensor, matrix_shape, wrap

ScaleRule = Literal["absmax", "search"]


def as_scheme(scheme: str | Scheme) -> Scheme:
    return scheme if isinstance(scheme, Scheme) else Scheme.parse(scheme)


def check_scale_rule(operation: str, scales: object) -> None:
    if scales not in get_args(ScaleRule):
        raise ValueError(f"{operation}: scales must be 'absmax' or 'search', not {scales!r}.")


def pack_finite(
    matrix: Tensor,
    scheme: Scheme,
    scales: ScaleRule,
    subject: str,
    advice: str = "",
    **options: Any,
) -> PackedMatrix:
    """Packs a matrix, or raises an error that starts with ``subject``."""
    if matrix.dtype not in KERNEL_DTYPES:
        raise TypeError(
            f"{subject} is {matrix.dtype}, but must be float32, bfloat16 or float16.{advice}"
        )
    packed, amax = quantize_blocks(matrix, scheme, scales=scales, **options)
    # A traced graph cannot branch on values; there, such blocks dequantize to NaN.
    if not (torch.compiler.is_compiling() or amax.is_meta or math.isfinite(amax)):
        counts = {"NaN": int(matrix.isnan().sum()), "infinite": int(matrix.isinf().sum())}
        found = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        raise ValueError(f"{subject} holds {found} values, which {scheme} cannot store.{advice}")
    return packed


def quantize(
    x: Tensor,
    scheme: str | Scheme,
    *,
    scales: ScaleRule = "absmax",
    rounding: Literal["nearest", "stochastic"] = "nearest",
    key: Key | None = None,
) -> QuantizedTensor:
    """Quantizes a float32, bfloat16 or float16 tensor of any shape and stride.

    NaN and infinity raise ValueError. Ties round to even. Blocks run along the last dimension, and
    all others count as rows. ``scheme`` is a Scheme or one of nvfp4, mxfp4, mxfp6, mxfp6-e3m2,
    mxfp8, fp8, fp8-tensor and fp8-block. ``absmax`` scales follow the format's published rule;
    ``search`` tries their neighbours for the least squared error and stores the same format.
    ``rounding="stochastic"`` needs a ``key``, and is unbiased except where an element saturates.
    """
    if not isinstance(x, Tensor) or x.layout != torch.strided:
        kind = x.layout if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"quantize: the input must be a dense tensor, not {kind}.")
    if isinstance(x, QuantizedTensor):
        raise TypeError(f"quantize: the input is already {x.scheme}. Call dequantize() first.")
    matrix = x.reshape(matrix_shape(x.shape))
    packed = pack_finite(
        matrix, as_scheme(scheme), scales, "quantize: the input", rounding=rounding, key=key
    )
    return wrap(packed, x.shape, x.dtype)


def _as_matrix(weight: Tensor, transposed: bool) -> Tensor:
    stored = weight.detach().mT if transposed else weight.detach()
    return stored.reshape(matrix_shape(stored.shape)).contiguous()


def quantize_weight(
    weight: Tensor,
    scheme: Scheme,
    scales: ScaleRule,
    transposed: bool,
    subject: str,
    advice: str,
    amax: float | None = None,
) -> QuantizedTensor:
    """With ``transposed``, blocks run along the second-to-last dimension.

    ``amax`` sets the global scale, and is at least the weight's own largest magnitude.
    """
    matrix = _as_matrix(weight, transposed)
    packed = pack_finite(matrix, scheme, scales, subject, advice, min_amax=amax or 0.0)
    return wrap(packed, weight.shape, weight.dtype, transposed)


def relative_error(weight: Tensor, quantized: QuantizedTensor) -> float:
    """The norm of the error over the norm of the weight, taken a few rows at a time."""
    matrix, packed = _as_matrix(weight, quantized._transposed), quantized.packed
    error = norm = 0.0
    step = max((1 << 18) // packed.cols, 1)
    for start in range(0, packed.rows, step):
        rows = matrix[start : start + step]
        miss = dequantize_blocks(packed.slice_rows(start, start + len(rows))).sub_(rows)
        error = math.hypot(error, torch.linalg.vector_norm(miss, dtype=torch.float64))
        norm = math.hypot(norm, torch.linalg.vector_norm(rows, dtype=torch.float64))
    return error / norm if norm else 0.0
