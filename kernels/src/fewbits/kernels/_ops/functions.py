"""The public functions over the operators."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor

from .._formats import FloatFormat
from .._key import Key, rounding_key
from .._packed import PackedMatrix
from .._scheme import Scheme
from . import linear, quantization

Rounding = Literal["nearest", "stochastic"]


def _format_name(operation: str, fmt: FloatFormat) -> str:
    if not isinstance(fmt, FloatFormat):
        raise TypeError(f"{operation}: fmt must be a FloatFormat such as E4M3, not {fmt!r}.")
    return fmt._name


def _arguments(packed: PackedMatrix) -> tuple[Any, ...]:
    return packed.scheme._spec, packed.cols, packed.codes, packed.scales, packed.global_scale


def encode(
    x: Tensor, fmt: FloatFormat, *, rounding: Rounding = "nearest", key: Key | None = None
) -> Tensor:
    """One unsigned code for each element: uint8, or uint16 for formats wider than 8 bits.

    Ties go to the even code. Values past the largest saturate, infinity included. Zero keeps its
    sign. NaN stays NaN, or raises ValueError if the format has none. E8M0 stores zero and negative
    values as NaN. On a GPU the error is a device-side assertion, like that of a bad index.

    ``rounding="stochastic"`` takes either neighbour, without bias, by the key and the flat index.
    """
    codes: Tensor = quantization.encode(
        x.detach(), _format_name("encode", fmt), rounding_key("encode", rounding, key)
    )
    return codes


def decode(codes: Tensor, fmt: FloatFormat, *, dtype: torch.dtype = torch.float32) -> Tensor:
    """The value of each code: exact in fp32, and otherwise rounded once to ``dtype``.

    A code with too many bits raises ValueError, or on a GPU a device-side assertion.
    """
    values: Tensor = quantization.decode(codes, _format_name("decode", fmt), dtype)
    return values


def quantize_blocks(
    x: Tensor,
    scheme: Scheme,
    *,
    scales: Literal["absmax", "search"] = "absmax",
    rounding: Rounding = "nearest",
    key: Key | None = None,
) -> tuple[PackedMatrix, Tensor]:
    """The packed matrix, and the input's largest magnitude as an fp32 scalar.

    A block that holds NaN or infinity gets a NaN scale and dequantizes to NaN; under a global scale
    every block does. The largest magnitude then is not finite, which is the cheap way to find out.
    ``absmax`` is the format's published rule; ``search`` takes the neighbouring scale with the
    least squared error. ``rounding="stochastic"`` keeps those scales and rounds the elements
    without bias, by the key, row and column; those beyond their block's range still saturate.
    """
    if not isinstance(scheme, Scheme):
        raise TypeError(f"quantize: scheme must be a Scheme (see Scheme.parse), not {scheme!r}.")
    if scales not in ("absmax", "search"):
        raise ValueError(f"quantize: scales must be 'absmax' or 'search', not {scales!r}.")
    options = scheme._spec, scales == "search", rounding_key("quantize", rounding, key)
    codes, block_scales, divisor, amax = quantization.quantize(x.detach(), *options)
    global_scale = divisor if scheme.has_global_scale else None
    return PackedMatrix(scheme, x.shape[1], codes, block_scales, global_scale), amax


def dequantize_blocks(packed: PackedMatrix, *, dtype: torch.dtype = torch.float32) -> Tensor:
    """The matrix, computed in fp32 and rounded to ``dtype``."""
    values: Tensor = quantization.dequantize(dtype, *_arguments(packed))
    return values


def packed_linear(
    x: Tensor, weight: PackedMatrix, bias: Tensor | None = None, *, transposed: bool = False
) -> Tensor:
    """``x @ weight.T + bias``, or ``x @ weight + bias`` if ``transposed``, in ``x``'s dtype.

    The weight is never expanded whole and ``x`` is never quantized. Sums are in fp32 and are
    rounded once. Gradients flow to ``x`` and ``bias``, and keep only the packed tensors.
    """
    return linear.linear(x, bias, transposed, *_arguments(weight))
