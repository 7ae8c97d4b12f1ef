"""The ``torch.ops.fewbits`` operators.

Each has an ``_allocate_*`` function, which validates and makes the outputs. It serves fake and real
tensors alike, so tracing and execution cannot disagree and no back end sees a bad size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends.dispatch import backend_for
from .._backends.draw import rounding_draw
from .._backends.subnormals import keeping_subnormals
from .._formats import KERNEL_DTYPES, parse_format
from .._key import require_usable_key
from .._packed import PackedMatrix
from .._scheme import parse_scheme
from .transposed import transposed_sums

library = torch.library.Library("fewbits", "DEF")
_PACKED = "str scheme, SymInt cols, Tensor codes, Tensor scales, Tensor? global_scale"


def define(schema: str, allocate: Callable[..., Any], run: Callable[..., Any]) -> Any:
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, keeping_subnormals(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fewbits::{name}", allocate, lib=library)
    return getattr(torch.ops.fewbits, name).default


def require_kernel_dtype(operation: str, what: str, dtype: torch.dtype) -> None:
    if dtype not in KERNEL_DTYPES:
        raise TypeError(f"{operation}: {what} must be float32, bfloat16 or float16, not {dtype}.")


def require_matrix(operation: str, x: Tensor) -> None:
    require_kernel_dtype(operation, "the input", x.dtype)
    if x.ndim != 2:
        raise ValueError(f"{operation}: the input must be a matrix, not of shape {tuple(x.shape)}.")


def _fails(condition: Tensor, rule: str) -> bool:
    """A GPU checks for itself, as it does torch's indexes, because asking it would synchronise."""
    if condition.is_cuda:
        torch._assert_async(condition, rule)
        return False
    return not condition


def _checked(
    scheme: str, cols: int, codes: Tensor, scales: Tensor, global_scale: Tensor | None
) -> PackedMatrix:
    packed = PackedMatrix(
        parse_scheme(scheme), cols, codes.contiguous(), scales.contiguous(), global_scale
    )
    packed.validate()
    return packed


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


Quantized = tuple[Tensor, Tensor, Tensor, Tensor]


def _allocate_quantize(
    x: Tensor, scheme: str, search: bool, key: Tensor | None = None
) -> Quantized:
    if key is not None:
        require_usable_key("quantize", key, x.device)
    require_matrix("quantize", x)
    parsed = parse_scheme(scheme)
    return (
        x.new_empty(parsed.codes_shape(*x.shape), dtype=torch.uint8),
        x.new_empty(parsed.scales_shape(*x.shape), dtype=parsed.scale_dtype),
        x.new_ones((), dtype=torch.float32),
        x.new_zeros((), dtype=torch.float32),
    )


def _quantize(x: Tensor, scheme: str, search: bool, key: Tensor | None = None) -> Quantized:
    codes, scales, global_scale, amax = outputs = _allocate_quantize(x, scheme, search, key)
    if x.numel():
        parsed = parse_scheme(scheme)
        divisor = global_scale if parsed.has_global_scale else None
        out = PackedMatrix(parsed, x.shape[1], codes, scales, divisor)
        backend_for(x).quantize(x.contiguous(), search, out, amax, rounding_draw(key))
    return outputs


def _allocate_dequantize(dtype: torch.dtype, packed: PackedMatrix) -> Tensor:
    require_kernel_dtype("dequantize", "dtype", dtype)
    return packed.codes.new_empty((packed.rows, packed.cols), dtype=dtype)


def _dequantize(dtype: torch.dtype, packed: PackedMatrix) -> Tensor:
    out = _allocate_dequantize(dtype, packed)
    if out.numel():
        backend_for(out).dequantize(packed, out)
    return out


def _allocate_linear(
    x: Tensor, bias: Tensor | None, transposed: bool, packed: PackedMatrix
) -> Tensor:
    require_kernel_dtype("linear", "the input", x.dtype)
    inner, outer = (packed.rows, packed.cols) if transposed else (packed.cols, packed.rows)
    shape, device = x.shape, packed.codes.device
    if not shape or shape[-1] != inner or x.device != device:
        raise ValueError(
            f"linear: the weight takes {inner} features on {device}, but the input has shape "
            f"{tuple(shape)} on {x.device}."
        )
    if bias is not None:
        require_kernel_dtype("linear", "the bias", bias.dtype)
        if bias.shape != (outer,) or bias.device != device:
            raise ValueError(
                f"linear: the bias must have shape ({outer},) on {device}, not "
                f"{tuple(bias.shape)} on {bias.device}."
            )
    return x.new_empty(*shape[:-1], outer)


def _linear(x: Tensor, bias: Tensor | None, transposed: bool, packed: PackedMatrix) -> Tensor:
    out = _allocate_linear(x, bias, transposed, packed)
    if not (x.numel() and out.numel()):
        return out.zero_() if bias is None else out.copy_(bias)
    if not transposed:
        bias = None if bias is None else bias.contiguous()
        backend_for(x).linear(x.contiguous(), packed, bias, out)
        return out
    sums = transposed_sums(backend_for(x), x.reshape(-1, packed.rows), packed)
    return out.copy_((sums if bias is None else sums.add_(bias)).view(out.shape))


encode = define(
    "encode(Tensor x, str format, Tensor? key=None) -> Tensor", _allocate_encode, _encode
)
decode = define(
    "decode(Tensor codes, str format, ScalarType dtype) -> Tensor", _allocate_decode, _decode
)
quantize = define(
    "quantize(Tensor x, str scheme, bool search, Tensor? key=None)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _allocate_quantize,
    _quantize,
)
dequantize = define(
    f"dequantize(ScalarType dtype, {_PACKED}) -> Tensor",
    lambda dtype, *packed: _allocate_dequantize(dtype, _checked(*packed)),
    lambda dtype, *packed: _dequantize(dtype, _checked(*packed)),
)
linear = define(
    f"linear(Tensor x, Tensor? bias, bool transposed, {_PACKED}) -> Tensor",
    lambda x, bias, transposed, *packed: _allocate_linear(x, bias, transposed, _checked(*packed)),
    lambda x, bias, transposed, *packed: _linear(x, bias, transposed, _checked(*packed)),
)
