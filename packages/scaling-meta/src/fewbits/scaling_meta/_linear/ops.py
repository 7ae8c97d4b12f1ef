"""The forward and the backward pass as custom ops, so that compiled and eager runs agree bitwise.

An op finds its layer's scales through a handle. The handle is a tensor and not an int, so that
torch.compile does not specialize on it and layers share compiled code.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from . import passes
from .call import Call, Saved, empty_saved
from .state import LayerState

_layers: weakref.WeakValueDictionary[int, LayerState] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_library = torch.library.Library("fewbits_scaling", "DEF")
CALL = "str recipe, ScalarType dtype, bool inputs_first, bool training, bool delayed, str splits"
# Replaying a CUDA graph would skip the Python that updates the scales.
_TAGS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()


def new_handle(layer: LayerState) -> Tensor:
    _layers[number := next(_numbers)] = layer
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def converted_layers() -> list[LayerState]:
    """All that are alive, oldest first."""
    return [layer for layer in _layers.values() if hasattr(layer, "recipe")]


def layer_of(handle: Tensor, recipe: str) -> LayerState:
    layer = _layers.get(int(handle))
    if layer is None or getattr(layer, "recipe", None) != recipe:
        raise RuntimeError(
            "The converted layer that this graph was made from is gone, or was reverted or "
            "converted again. To export a model, revert it first."
        )
    return layer


def _forward(
    handle: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, keep: bool, *call: Any
) -> tuple[Tensor, ...]:
    out, saved = passes.forward(layer_of(handle, call[0]), x, weight, bias, keep, Call(*call))
    return out, *saved


def _fake_forward(
    handle: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, keep: bool, *rest: Any
) -> tuple[Tensor, ...]:
    call, (tokens, features) = Call(*rest), x.shape
    out = x.new_empty(tokens, weight.shape[call.inputs_first], dtype=call.dtype)
    return out, *empty_saved(x, tokens, features, keep, call)


def _backward(handle: Tensor, grad: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    saved, wanted, call = Saved(*rest[:3]), (rest[3], rest[4]), Call(*rest[5:])
    return passes.backward(layer_of(handle, call.recipe), grad, weight, saved, wanted, call)


def _fake_backward(handle: Tensor, grad: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    of_input, of_weight, call = rest[3], rest[4], Call(*rest[5:])
    input_shape = grad.shape[0], weight.shape[not call.inputs_first]
    dtype = passes.weight_grad_dtype(weight, call)
    return (
        grad.new_empty(input_shape if of_input else 0),
        grad.new_empty(weight.shape, dtype=dtype) if of_weight else grad.new_empty(0),
    )


def define(schema: str, run: Any, fake: Any, autograd: tuple[Any, Any] | None = None) -> Any:
    """``autograd`` has a function that saves for the backward pass, and one that runs it."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *_TAGS))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fewbits_scaling::{name}", fake, lib=_library)
    if autograd:
        torch.library.register_autograd(
            f"fewbits_scaling::{name}", autograd[1], setup_context=autograd[0], lib=_library
        )
    return getattr(torch.ops.fewbits_scaling, name).default


def save_for_backward(
    ctx: Any, handle: Tensor, inputs: tuple[Tensor, ...], saved: tuple[Tensor, ...]
) -> None:
    ctx.save_for_backward(handle, *inputs, *saved)
    ctx.mark_non_differentiable(*saved)
    ctx.set_materialize_grads(False)
    if type(handle) is Tensor:  # a graph keeps its layer alive, as it would keep the weight
        ctx.layer = _layers.get(int(handle))


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "A converted layer has no second derivative, so create_graph=True cannot pass through "
            "it. Leave the layer out with convert(..., skip=...)."
        )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    handle, _, weight, _, _, *ctx.call = inputs
    save_for_backward(ctx, handle, (weight,), output[1:])


def _gradients(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    refuse_second_derivative()
    handle, *saved = ctx.saved_tensors
    of_input, of_weight, of_bias = ctx.needs_input_grad[1:4]
    grads: list[Tensor | None] = [None] * (5 + len(ctx.call))
    if grad is not None and (of_input or of_weight):
        both = _linear_backward(handle, grad, *saved, of_input, of_weight, *ctx.call)
        grads[1:3] = both[0] if of_input else None, both[1] if of_weight else None
    if grad is not None and of_bias:
        grads[3] = grad.sum(0, dtype=torch.float32)
    return tuple(grads)


linear = define(
    f"linear(Tensor handle, Tensor x, Tensor weight, Tensor? bias, bool keep, {CALL})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
    autograd=(_save, _gradients),
)
_linear_backward = define(
    "linear_backward(Tensor handle, Tensor grad, Tensor weight, Tensor codes, Tensor scales,"
    f" Tensor notes, bool of_input, bool of_weight, {CALL}) -> (Tensor, Tensor)",
    _backward,
    _fake_backward,
)
