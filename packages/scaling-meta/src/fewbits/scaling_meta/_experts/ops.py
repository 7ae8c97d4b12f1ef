"""A grouped matmul as two custom ops, whose shapes do not depend on the routing.

Rows outside the experts' bounds give zeros, and so does an expert without rows in a gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._linear.call import Call, Saved
from .._linear.ops import CALL, define, layer_of, refuse_second_derivative, save_for_backward
from .._linear.passes import weight_grad_dtype
from . import in_batches, one_by_one
from .group import Group


def _method(x: Tensor, call: Call) -> Any:
    return in_batches if in_batches.serves(x, call) else one_by_one


def _allocate_forward(
    handle: Tensor, x: Tensor, weight: Tensor, bias: Any, bounds: Tensor, keep: bool, *rest: Any
) -> tuple[Tensor, ...]:
    call = Call(*rest)
    out = x.new_empty(x.shape[0], weight.shape[1 + call.inputs_first], dtype=call.dtype)
    return out, *_method(x, call).empty_saved(x, weight.shape[0], keep, call)


def _forward(
    handle: Tensor, x: Tensor, weight: Tensor, bias: Any, bounds: Tensor, keep: bool, *call: Any
) -> tuple[Tensor, ...]:
    out, *saved = _allocate_forward(handle, x, weight, bias, bounds, keep, *call)
    group = Group(layer_of(handle, call[0]), weight, bounds.tolist(), Call(*call))
    out[: group.bounds[0]] = out[group.bounds[-1] :] = 0
    _method(x, group.call).forward(group, x, bias, keep, out, Saved(*saved))
    return out, *saved


def _allocate_backward(
    handle: Tensor, grad: Tensor, weight: Tensor, bounds: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    (of_input, of_weight, of_bias), call = rest[3:6], Call(*rest[6:])
    return (
        grad.new_empty((grad.shape[0], weight.shape[2 - call.inputs_first]) if of_input else 0),
        grad.new_empty(weight.shape if of_weight else 0, dtype=weight_grad_dtype(weight, call)),
        grad.new_empty((weight.shape[0], grad.shape[1]) if of_bias else 0, dtype=torch.float32),
    )


def _backward(
    handle: Tensor, grad: Tensor, weight: Tensor, bounds: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    grads, call = _allocate_backward(handle, grad, weight, bounds, *rest), Call(*rest[6:])
    of_input, of_weight, of_bias = _only(rest[3:6], grads)
    group = Group(layer_of(handle, call.recipe), weight, bounds.tolist(), call)
    if of_input is not None:
        of_input[: group.bounds[0]] = of_input[group.bounds[-1] :] = 0
    for expert in range(len(weight)):
        if of_weight is not None and not group.size(expert):
            of_weight[expert] = 0
        if of_bias is not None:
            of_bias[expert] = grad[group.rows(expert, expert + 1)].sum(0, dtype=torch.float32)
    if any(rest[3:5]):
        _method(grad, call).backward(group, grad, Saved(*rest[:3]), of_input, of_weight)
    return grads


def _only(wanted: tuple[bool, ...], grads: tuple[Tensor, ...]) -> list[Tensor | None]:
    return [grad if is_wanted else None for is_wanted, grad in zip(wanted, grads, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    handle, _, weight, _, bounds, _, *ctx.call = inputs
    save_for_backward(ctx, handle, (weight, bounds), output[1:])


def _gradients(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    refuse_second_derivative()
    handle, *saved = ctx.saved_tensors
    wanted = ctx.needs_input_grad[1:4]
    grads: list[Tensor | None] = [None] * (6 + len(ctx.call))
    if grad is not None:
        grads[1:4] = _only(wanted, _grouped_backward(handle, grad, *saved, *wanted, *ctx.call))
    return tuple(grads)


grouped_linear = define(
    "grouped_linear(Tensor handle, Tensor x, Tensor weight, Tensor? bias, Tensor bounds, bool keep,"
    f" {CALL}, int stream) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _allocate_forward,
    autograd=(_save, _gradients),
)
_grouped_backward = define(
    "grouped_linear_backward(Tensor handle, Tensor grad, Tensor weight, Tensor bounds,"
    " Tensor codes, Tensor scales, Tensor notes, bool of_input, bool of_weight, bool of_bias,"
    f" {CALL}, int stream) -> (Tensor, Tensor, Tensor)",
    _backward,
    _allocate_backward,
)
