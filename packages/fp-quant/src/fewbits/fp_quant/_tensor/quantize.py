"""Quantizes one tensor."""

from __future__ import annotations

import math
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fewbits.kernels import (
    Activations,
    Key,
    PackedMatrix,
    Scheme,
    dequantize_blocks,
    quantize_blocks,
)
from fewbits.kernels._activations import input_rounding

from . import ops  # noqa: F401 (registers the ops that work on packed tensors)
from .matmul import KERNEL_DTYPES
from .quantized import QuantizedTensor, matrix_shape, wrap

ScaleRule = Literal["absmax", "search"]


def as_scheme(scheme: str | Scheme) -> Scheme:
    return scheme if isinstance(scheme, Scheme) else Scheme.parse(scheme)


def check_scale_rule(operation: str, scales: object) -> None:
    if scales not in get_args(ScaleRule):
        raise ValueError(f"{operation}: scales must be 'absmax' or 'search', not {scales!r}.")


def check_activations(operation: str, activations: Activations | None) -> None:
    input_rounding(operation, activations, None, torch.device("cpu"))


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
    activations: Activations | None = None,
) -> QuantizedTensor:
    """Quantizes a float32, bfloat16 or float16 tensor of any shape and stride.

    NaN and infinity raise ValueError. Ties round to even. Blocks run along the last dimension, and
    all others count as rows. ``scheme`` is a Scheme or one of nvfp4, mxfp4, mxfp6, mxfp6-e3m2,
    mxfp8, fp8, fp8-tensor and fp8-block. ``absmax`` scales follow the format's published rule;
    ``search`` tries their neighbours for the least squared error and stores the same format.
    ``rounding="stochastic"`` needs a ``key``, and is unbiased except where an element saturates.
    ``activations``, such as "int8", is the format that inputs are rounded to where it is a weight.
    """
    check_activations("quantize", activations)
    if not isinstance(x, Tensor) or x.layout != torch.strided:
        kind = x.layout if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"quantize: the input must be a dense tensor, not {kind}.")
    if isinstance(x, QuantizedTensor):
        raise TypeError(f"quantize: the input is already {x.scheme}. Call dequantize() first.")
    matrix = x.reshape(matrix_shape(x.shape))
    packed = pack_finite(
        matrix, as_scheme(scheme), scales, "quantize: the input", rounding=rounding, key=key
    )
    return wrap(packed, x.shape, x.dtype, activations=activations)


def as_matrix(weight: Tensor, transposed: bool) -> Tensor:
    stored = weight.detach().mT if transposed else weight.detach()
    return stored.reshape(matrix_shape(stored.shape)).contiguous()


def _pack_experts(
    stack: Tensor, scheme: Scheme, scales: ScaleRule, amax: float
) -> PackedMatrix | None:
    """Gives each expert a global scale, or returns None if the stack is not finite.

    Each is the whole stack's times a power of two. So the values are those that one global scale
    gives, on which older checkpoints and adapters rely, except where that would lose precision.
    """
    lows, highs = stack.flatten(1).aminmax(dim=1)
    tops = [0.0] * len(stack) if stack.is_meta else torch.maximum(-lows, highs).tolist()
    if not all(map(math.isfinite, tops)):
        return None
    amax, experts = max(amax, *tops), []
    for matrix, top in zip(stack, tops, strict=True):
        # One power short of the most, which leaves the scale search its room.
        shift = max(math.frexp(amax / top)[1] - 2, 0) if top else 0
        options: dict[str, Any] = {"scales": scales, "min_amax": math.ldexp(amax, -shift)}
        experts.append(quantize_blocks(matrix, scheme, **options)[0][2:])
    codes, block_scales, global_scales = zip(*experts, strict=True)
    parts = torch.cat(codes), torch.cat(block_scales), torch.stack(global_scales)
    return PackedMatrix(scheme, stack.shape[2], *parts)


def quantize_weight(
    weight: Tensor,
    scheme: Scheme,
    scales: ScaleRule,
    transposed: bool,
    subject: str,
    advice: str,
    amax: float | None = None,
    activations: Activations | None = None,
) -> QuantizedTensor:
    """With ``transposed``, blocks run along the second-to-last dimension.

    ``amax`` sets the global scale, and is at least the weight's own largest magnitude. Each
    expert of a stack gets its own, unless blocks span experts.
    """
    matrix = as_matrix(weight, transposed)
    packed = None
    if weight.ndim == 3 and weight.numel() and weight.dtype in KERNEL_DTYPES:
        stack, height = matrix.unflatten(0, (len(weight), -1)), scheme.block[0]
        if scheme.has_global_scale and height and stack.shape[1] % height == 0:
            packed = _pack_experts(stack, scheme, scales, amax or 0.0)
    if packed is None:
        packed = pack_finite(matrix, scheme, scales, subject, advice, min_amax=amax or 0.0)
    return wrap(packed, weight.shape, weight.dtype, transposed, activations=activations)


def relative_error(weight: Tensor, quantized: QuantizedTensor) -> float:
    """The norm of the error over the norm of the weight, taken a few rows at a time."""
    matrix, packed = as_matrix(weight, quantized._transposed), quantized.packed
    error = norm = 0.0
    step = max((1 << 18) // packed.cols, 1)
    for start in range(0, packed.rows, step):
        rows = matrix[start : start + step]
        miss = dequantize_blocks(packed.slice_rows(start, start + len(rows))).sub_(rows)
        error = math.hypot(error, torch.linalg.vector_norm(miss, dtype=torch.float64))
        norm = math.hypot(norm, torch.linalg.vector_norm(rows, dtype=torch.float64))
    return error / norm if norm else 0.0
