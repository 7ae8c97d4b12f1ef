"""encode and decode, which convert between values and one code for each element."""

from __future__ import annotations

import torch
from torch import Tensor

from .._backends.dispatch import backend_for
from .._backends.draw import rounding_draw
from .._formats import FloatFormat, parse_format
from .._internals import assert_on_device
from .._key import Key, Rounding, require_usable_key, rounding_key
from .registry import define, require_kernel_dtype


def encode(
    x: Tensor, fmt: FloatFormat, *, rounding: Rounding = "nearest", key: Key | None = None
) -> Tensor:
    """One unsigned code for each element: uint8, or uint16 for formats wider than 8 bits.

    Ties go to the even code. Values past the largest saturate, infinity included. Zero keeps its
    sign. NaN stays NaN, or raises ValueError if the format has none. E8M0 stores zero and negative
    values as NaN. On a GPU the error is a device-side assertion, like that of a bad index.

    ``rounding="stochastic"`` takes either neighbour, without bias, by the key and the flat index.
    """
    codes: Tensor = _encode_op(
        x.detach(), _format_name("encode", fmt), rounding_key("encode", rounding, key)
    )
    return codes


def decode(codes: Tensor, fmt: FloatFormat, *, dtype: torch.dtype = torch.float32) -> Tensor:
    """The value of each code: exact in fp32, and otherwise rounded once to ``dtype``.

    A code with too many bits raises ValueError, or on a GPU a device-side assertion.
    """
    values: Tensor = _decode_op(codes, _format_name("decode", fmt), dtype)
    return values


def _format_name(operation: str, fmt: FloatFormat) -> str:
    if not isinstance(fmt, FloatFormat):
        raise TypeError(f"{operation}: fmt must be a FloatFormat such as E4M3, not {fmt!r}.")
    return fmt._name


def _fails(condition: Tensor, rule: str) -> bool:
    """On a GPU this is a device-side assertion, because reading the result would synchronise."""
    if condition.is_cuda:
        assert_on_device(condition, rule)
        return False
    return not condition


def _allocate_encode(x: Tensor, fmt: str, key: Tensor | None = None) -> Tensor:
    if key is not None:
        require_usable_key("encode", key, x.device)
    require_kernel_dtype("encode", "the input", x.dtype)
    return x.new_empty(x.shape, dtype=parse_format(fmt)._code_dtype)


def _encode(x: Tensor, fmt: str, key: Tensor | None = None) -> Tensor:
    out, parsed = _allocate_encode(x, fmt, key), parse_format(fmt)
    largest = x.new_zeros((), dtype=torch.float32)
    if out.numel():
        backend_for(x).encode(x.contiguous(), parsed, out, largest, rounding_draw(key))
    if parsed.specials == "none" and _fails(~largest.isnan(), f"encode: {fmt} has no NaN"):
        raise ValueError(
            f"encode: the input holds {int(x.isnan().sum())} NaN values, and {fmt} has no NaN."
        )
    return out


def _allocate_decode(codes: Tensor, fmt: str, dtype: torch.dtype) -> Tensor:
    require_kernel_dtype("decode", "dtype", dtype)
    if codes.dtype != (expected := parse_format(fmt)._code_dtype):
        raise TypeError(f"decode: {fmt} codes must be {expected}, not {codes.dtype}.")
    return codes.new_empty(codes.shape, dtype=dtype)


def _decode(codes: Tensor, fmt: str, dtype: torch.dtype) -> Tensor:
    out, parsed = _allocate_decode(codes, fmt, dtype), parse_format(fmt)
    largest = codes.new_zeros((), dtype=torch.int32)
    if out.numel():
        backend_for(codes).decode(codes.contiguous(), parsed, out, largest)
    rule = f"decode: {fmt} codes are below {1 << parsed.bits}"
    if parsed.bits % 8 and _fails(largest < 1 << parsed.bits, rule):
        raise ValueError(
            f"{rule}, but the input holds {int(largest)}. Pass one code to an element, not packed "
            "bytes."
        )
    return out


_encode_op = define(
    "encode(Tensor x, str format, Tensor? key=None) -> Tensor", _allocate_encode, _encode
)
_decode_op = define(
    "decode(Tensor codes, str format, ScalarType dtype) -> Tensor", _allocate_decode, _decode
)
