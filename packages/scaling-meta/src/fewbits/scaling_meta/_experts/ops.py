"""A grouped matmul as two custom ops, whose shapes do not depend on the routing."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._linear.call import Call, Saved
from .._linear.ops import CALL, define, layer_of, refuse_second_derivative, save_for_backward
from . import grouped


def _forward(
    handle: Tensor, x: Tensor, weight: Tensor, bias: Any, bounds: Tensor, keep: bool, *call: Any
) -> tuple[Tensor, ...]:
    layer = layer_of(handle, call[0])
    out, saved = grouped.forward(layer, x, weight, bias, bounds.tolist(), keep, Call(*call))
    return out, *saved


def _fake_forward(
    handle: Tensor, x: Tensor, weight: Tensor, bias: Any, bounds: Tensor, keep: bool, *rest: Any
) -> tuple[Tensor, ...]:
    call = Call(*rest)
    out = x.new_empty(x.shape[0], weight.shape[1 + call.inputs_first], dtype=call.dtype)
    return out, *grouped.empty_stacked(x, weight.shape[0], keep, call)


def _backward(
    handle: Tensor, grad: Tensor, weight: Tensor, bounds: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    saved, wanted, call = Saved(*rest[:3]), (rest[3], rest[4], rest[5]), Call(*rest[6:])
    layer = layer_of(handle, call.recipe)
    return grouped.backward(layer, grad, weight, saved, bounds.tolist(), wanted, call)


def _fake_backward(
    handle: Tensor, grad: Tensor, weight: Tensor, bounds: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    return grouped.empty_gradients(grad, weight, (rest[3], rest[4], rest[5]), Call(*rest[6:]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    handle, _, weight, _, bounds, _, *ctx.call = inputs
    save_for_backward(ctx, handle, (weight, bounds), output[1:])


def _gradients(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    refuse_second_derivative()
    handle, *saved = ctx.saved_tensors
    wanted = ctx.needs_input_grad[1:4]
    grads: list[Tensor | None] = [None] * (6 + len(ctx.call))
    if grad is not None:
        found = _grouped_backward(handle, grad, *saved, *wanted, *ctx.call)
        grads[1:4] = (each if needed else None for each, needed in zip(found, wanted, strict=True))
    return tuple(grads)


grouped_linear = define(
    "grouped_linear(Tensor handle, Tensor x, Tensor weight, Tensor? bias, Tensor bounds, bool keep,"
    f" {CALL}, int stream) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
    autograd=(_save, _gradients),
)
_grouped_backward = define(
    "grouped_linear_backward(Tensor handle, Tensor grad, Tensor weight, Tensor bounds,"
    " Tensor codes, Tensor scales, Tensor notes, bool of_input, bool of_weight, bool of_bias,"
    f" {CALL}, int stream) -> (Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
