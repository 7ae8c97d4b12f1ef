"""The operators that draw keyed random numbers. As in _ops.py, one function validates for all."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._backends.dispatch import backend_for, forced_backend, keeping_backend
from .._backends.draw import (
    Constants,
    Draw,
    Purpose,
    dropout_constants,
    normal_constants,
    uniform_constants,
)
from .._key import require_usable_key
from .linear import is_transformed
from .quantization import define, library, require_kernel_dtype

_PLACE = "Tensor key, Tensor? rows, SymInt col_offset"
# The top byte of a column's counter holds the purpose.
_MAX_COLUMNS = 1 << 58


def _allocate_philox(counter: Tensor, key: Tensor) -> Tensor:
    require_usable_key("philox4x32", key, counter.device)
    if counter.dtype != torch.int64 or counter.shape[-1:] != (4,):
        raise ValueError(
            f"philox4x32: the counter must be int64 of shape [..., 4], not {counter.dtype} of "
            f"shape {tuple(counter.shape)}."
        )
    return counter.new_empty(counter.shape)


def _philox(counter: Tensor, key: Tensor) -> Tensor:
    out = _allocate_philox(counter, key)
    if out.numel():
        backend_for(counter).philox(counter.contiguous(), key.contiguous(), out)
    return out


def _check(operation: str, x: Tensor, key: Tensor, rows: Tensor | None, col_offset: int) -> None:
    require_kernel_dtype(operation, "the tensor", x.dtype)
    require_usable_key(operation, key, x.device)
    if rows is not None and (
        rows.dtype != torch.int64 or rows.shape != x.shape[:-1] or rows.device != x.device
    ):
        raise ValueError(
            f"{operation}: rows must be int64 of shape {tuple(x.shape[:-1])} on {x.device}, not "
            f"{rows.dtype} of shape {tuple(rows.shape)} on {rows.device}."
        )
    if col_offset < 0 or col_offset + math.prod(x.shape[-1:]) > _MAX_COLUMNS:
        raise ValueError(f"{operation}: columns must be from 0 to 2^58, but start at {col_offset}.")


def _run(
    x: Tensor | None, out: Tensor, purpose: Purpose, constants: Constants, *place: Any
) -> None:
    if out.numel():
        key, rows, col_offset = place
        rows = None if rows is None else rows.contiguous()
        matrix = out.view(-1, math.prod(out.shape[-1:]))
        x = None if x is None else x.contiguous().view(matrix.shape)
        backend_for(out).random(
            x, Draw(purpose, constants, key.contiguous(), rows, col_offset), matrix
        )


def _allocate_dropout(x: Tensor, p: float, *place: Any) -> Tensor:
    _check("dropout", x, *place)
    return x.new_empty(x.shape)


def _dropout(x: Tensor, p: float, *place: Any) -> Tensor:
    out = _allocate_dropout(x, p, *place)
    _run(x, out, Purpose.DROPOUT, dropout_constants(p), *place)
    return out


def _fill(out: Tensor, purpose: Purpose, constants: Constants, *place: Any) -> None:
    dense = out if out.is_contiguous() else out.new_empty(out.shape)
    _run(None, dense, purpose, constants, *place)
    if dense is not out:
        out.copy_(dense)
    torch.autograd.graph.increment_version(out)


def _check_uniform(out: Tensor, low: float, high: float, *place: Any) -> None:
    _check("uniform_", out, *place)


def _uniform(out: Tensor, low: float, high: float, *place: Any) -> None:
    _check_uniform(out, low, high, *place)
    _fill(out, Purpose.UNIFORM, uniform_constants(low, high, out.dtype), *place)


def _check_normal(out: Tensor, *arguments: Any) -> None:
    _check("normal_", out, *arguments[4:])


def _normal(out: Tensor, *arguments: Any) -> None:
    _check_normal(out, *arguments)
    _fill(out, Purpose.NORMAL, normal_constants(*arguments[:4], out.dtype), *arguments[4:])


philox = define("philox(Tensor counter, Tensor key) -> Tensor", _allocate_philox, _philox)
_dropout_op = define(f"dropout(Tensor x, float p, {_PLACE}) -> Tensor", _allocate_dropout, _dropout)
uniform_ = define(
    f"fill_uniform(Tensor(a!) out, float low, float high, {_PLACE}) -> ()", _check_uniform, _uniform
)
normal_ = define(
    f"fill_normal(Tensor(a!) out, float mean, float std, float low, float high, {_PLACE}) -> ()",
    _check_normal,
    _normal,
)


class _Dropout(torch.autograd.Function):
    """The same mask serves the value, its gradient and its tangent."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _dropout_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.p, key, rows, ctx.col_offset = inputs
        ctx.backend = forced_backend.get()
        ctx.save_for_backward(key, rows)
        ctx.save_for_forward(key, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with keeping_backend(ctx.backend):
            return dropout(grad, ctx.p, *ctx.saved_tensors, ctx.col_offset), *[None] * 4

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return dropout(tangents[0], ctx.p, *ctx.saved_tensors, ctx.col_offset)


def dropout(*arguments: Any) -> Tensor:
    """The operator, differentiable in whichever way is being used."""
    function: Any = _Dropout.apply if is_transformed() else _dropout_op
    out: Tensor = function(*arguments)
    return out


torch.library.register_autograd(
    "fewbits::dropout", _Dropout.backward, setup_context=_Dropout.setup_context, lib=library
)
