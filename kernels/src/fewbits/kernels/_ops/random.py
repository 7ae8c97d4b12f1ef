"""Random numbers that depend only on a key and on an element's row id and column.

``rows`` holds each row's id: int64, shaped like ``x.shape[:-1]``, and by default counting from 0.
``col_offset`` is the first column's number. So a piece of a tensor gets that piece of the values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.dispatch import backend_for, keeping_backend
from .._backends.draw import (
    Constants,
    Draw,
    Purpose,
    dropout_constants,
    normal_constants,
    uniform_constants,
)
from .._backends.forced import forced_backend
from .._key import Key, key_tensor, require_usable_key
from .registry import define, differentiable, require_kernel_dtype

_POSITION = "Tensor key, Tensor? rows, SymInt col_offset"
# The top byte of a column's counter holds the purpose.
_MAX_COLUMNS = 1 << 58


def philox4x32(counter: Tensor, key: Key | Sequence[int]) -> Tensor:
    """Philox4x32 with 10 rounds, from int64 [..., 4] to the same. Each word is taken mod 2^32."""
    words: Tensor = _philox_op(counter, key_tensor("philox4x32", key))
    return words


def keyed_dropout(
    x: Tensor, p: float, key: Key, *, rows: Tensor | None = None, col_offset: int = 0
) -> Tensor:
    """Multiplies each element by 0 with probability p, and otherwise by 1 / (1 - p).

    NaN and infinity therefore stay non-finite. The backward pass makes the mask again.
    """
    return _differentiable_dropout(x, p, key_tensor("dropout", key), rows, col_offset)


def keyed_uniform_(
    t: Tensor,
    key: Key,
    low: float = 0.0,
    high: float = 1.0,
    *,
    rows: Tensor | None = None,
    col_offset: int = 0,
) -> Tensor:
    """Fills t from [low, high). Values are made in fp32 and rounded to stay in the interval."""
    position = key_tensor("uniform_", key), rows, col_offset
    _uniform_op(_writable("uniform_", t), low, high, *position)
    return t


def keyed_normal_(
    t: Tensor,
    key: Key,
    mean: float = 0.0,
    std: float = 1.0,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    rows: Tensor | None = None,
    col_offset: int = 0,
) -> Tensor:
    """Fills t from a normal distribution that is cut to [low, high], by inverting it.

    Without bounds, values reach 6.2 standard deviations.
    """
    position = key_tensor("normal_", key), rows, col_offset
    _normal_op(_writable("normal_", t), mean, std, low, high, *position)
    return t


def _writable(operation: str, t: Tensor) -> Tensor:
    if t.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{operation}: the tensor requires a gradient. Use torch.no_grad().")
    return t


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
    x: Tensor | None, out: Tensor, purpose: Purpose, constants: Constants, *position: Any
) -> None:
    if out.numel():
        key, rows, col_offset = position
        rows = None if rows is None else rows.contiguous()
        matrix = out.view(-1, math.prod(out.shape[-1:]))
        x = None if x is None else x.contiguous().view(matrix.shape)
        backend_for(out).random(
            x, Draw(purpose, constants, key.contiguous(), rows, col_offset), matrix
        )


def _allocate_dropout(x: Tensor, p: float, *position: Any) -> Tensor:
    _check("dropout", x, *position)
    return x.new_empty(x.shape)


def _dropout(x: Tensor, p: float, *position: Any) -> Tensor:
    out = _allocate_dropout(x, p, *position)
    _run(x, out, Purpose.DROPOUT, dropout_constants(p), *position)
    return out


def _fill(out: Tensor, purpose: Purpose, constants: Constants, *position: Any) -> None:
    dense = out if out.is_contiguous() else out.new_empty(out.shape)
    _run(None, dense, purpose, constants, *position)
    if dense is not out:
        out.copy_(dense)
    torch.autograd.graph.increment_version(out)


def _check_uniform(out: Tensor, low: float, high: float, *position: Any) -> None:
    _check("uniform_", out, *position)


def _uniform(out: Tensor, low: float, high: float, *position: Any) -> None:
    _check_uniform(out, low, high, *position)
    _fill(out, Purpose.UNIFORM, uniform_constants(low, high, out.dtype), *position)


def _check_normal(out: Tensor, *arguments: Any) -> None:
    _check("normal_", out, *arguments[4:])


def _normal(out: Tensor, *arguments: Any) -> None:
    _check_normal(out, *arguments)
    _fill(out, Purpose.NORMAL, normal_constants(*arguments[:4], out.dtype), *arguments[4:])


_philox_op = define("philox(Tensor counter, Tensor key) -> Tensor", _allocate_philox, _philox)
_dropout_op = define(
    f"dropout(Tensor x, float p, {_POSITION}) -> Tensor", _allocate_dropout, _dropout
)
_uniform_op = define(
    f"fill_uniform(Tensor(a!) out, float low, float high, {_POSITION}) -> ()",
    _check_uniform,
    _uniform,
)
_normal_op = define(
    f"fill_normal(Tensor(a!) out, float mean, float std, float low, float high, {_POSITION}) -> ()",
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
            grad_x = _differentiable_dropout(grad, ctx.p, *ctx.saved_tensors, ctx.col_offset)
        return grad_x, *[None] * 4

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _differentiable_dropout(tangents[0], ctx.p, *ctx.saved_tensors, ctx.col_offset)


_differentiable_dropout = differentiable(_dropout_op, _Dropout)
