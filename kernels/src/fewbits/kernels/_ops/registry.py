"""How an operator is registered with torch, and the checks that several operators share.

Each operator has an ``_allocate_*`` or ``_check_*`` function that validates its arguments and makes
its outputs. It serves fake and real tensors alike, so tracing and execution cannot disagree, and no
back end sees a bad size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends.subnormals import keeping_subnormals
from .._formats import KERNEL_DTYPES
from .._internals import is_transformed
from .._packed import PackedMatrix
from .._scheme import parse_scheme

_library = torch.library.Library("fewbits", "DEF")
# An operator cannot take a PackedMatrix, so it takes these in its place.
PACKED_SCHEMA = "str scheme, SymInt cols, Tensor codes, Tensor scales, Tensor? global_scale"


def define(schema: str, allocate: Callable[..., Any], run: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, keeping_subnormals(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fewbits::{name}", allocate, lib=_library)
    return getattr(torch.ops.fewbits, name).default


def differentiable(operator: Any, function: Any) -> Callable[..., Tensor]:
    """Gives the operator the derivatives of an ``autograd.Function``, and returns a way to call it.

    Under torch.func and in forward mode a registered backward gives zeros, so there the call goes
    through the Function itself.
    """
    torch.library.register_autograd(
        operator, function.backward, setup_context=function.setup_context, lib=_library
    )

    def call(*arguments: Any) -> Tensor:
        out: Tensor = (function.apply if is_transformed() else operator)(*arguments)
        return out

    return call


def to_arguments(packed: PackedMatrix) -> tuple[Any, ...]:
    return packed.scheme._spec, packed.cols, packed.codes, packed.scales, packed.global_scale


def from_arguments(
    scheme: str, cols: int, codes: Tensor, scales: Tensor, global_scale: Tensor | None
) -> PackedMatrix:
    global_scale = None if global_scale is None else global_scale.contiguous()
    packed = PackedMatrix(
        parse_scheme(scheme), cols, codes.contiguous(), scales.contiguous(), global_scale
    )
    packed.validate()
    return packed


def require_kernel_dtype(operation: str, what: str, dtype: torch.dtype) -> None:
    if dtype not in KERNEL_DTYPES:
        raise TypeError(f"{operation}: {what} must be float32, bfloat16 or float16, not {dtype}.")


def require_matrix(operation: str, x: Tensor) -> None:
    require_kernel_dtype(operation, "the input", x.dtype)
    if x.ndim != 2:
        raise ValueError(f"{operation}: the input must be a matrix, not of shape {tuple(x.shape)}.")
