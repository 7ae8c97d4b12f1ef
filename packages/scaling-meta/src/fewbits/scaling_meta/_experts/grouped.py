"""The two passes of a grouped matmul, on real local tensors.

The rows are sorted by expert, and expert ``e`` takes those from ``bounds[e]`` to ``bounds[e + 1]``.
Each expert runs a linear layer's passes on its own rows, so it has its own scales, and no block or
Hadamard transform spans two experts. Rows outside the bounds give zeros.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from .._linear import passes
from .._linear.call import Call, Saved, empty_saved
from .._linear.state import LayerState

_ALIGNMENT = 16  # elements, so that cuBLAS takes every expert's part of a saved tensor


def empty_stacked(x: Tensor, experts: int, keep: bool, call: Call) -> Saved:
    """Flat tensors with room for what the experts save, however the rows are routed.

    An expert's last block may be short, which costs it at most what a single row would.
    """
    whole, single = (empty_saved(x, rows, x.shape[1], keep, call) for rows in (x.shape[0], 1))
    return Saved._make(
        a.new_empty(a.numel() + experts * (b.numel() + _ALIGNMENT))
        for a, b in zip(whole, single, strict=True)
    )


def _groups(
    bounds: list[int], stacked: Saved, features: int, keep: bool, call: Call
) -> Iterator[tuple[int, slice, Saved, Call]]:
    """Each expert that has rows, its rows, its views of the saved tensors, and its call."""
    spans = list(enumerate(itertools.pairwise(bounds)))
    used, like = [0] * len(stacked), torch.empty(0, device="meta")
    # Even a call without rows must advance the noise step.
    for expert, (start, stop) in [(e, (a, b)) for e, (a, b) in spans if b > a] or spans[:1]:
        views = []
        for index, part in enumerate(empty_saved(like, stop - start, features, keep, call)):
            views.append(stacked[index].narrow(0, used[index], part.numel()).view(part.shape))
            used[index] += part.numel() + -part.numel() % _ALIGNMENT
        yield expert, slice(start, stop), Saved(*views), call._replace(stream=call.stream + expert)


def forward(
    layer: LayerState,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    bounds: list[int],
    keep: bool,
    call: Call,
) -> tuple[Tensor, Saved]:
    out = x.new_empty(len(x), weight.shape[1 + call.inputs_first], dtype=call.dtype)
    out[: bounds[0]] = out[bounds[-1] :] = 0
    stacked = Saved._make(part.zero_() for part in empty_stacked(x, len(weight), keep, call))
    for expert, rows, views, own_call in _groups(bounds, stacked, x.shape[1], keep, call):
        own_bias = None if bias is None else bias[expert]
        out[rows], saved = passes.forward(layer, x[rows], weight[expert], own_bias, keep, own_call)
        for view, part in zip(views, saved, strict=True):
            view.copy_(part)
    return out, stacked


def backward(
    layer: LayerState,
    grad: Tensor,
    weight: Tensor,
    stacked: Saved,
    bounds: list[int],
    wanted: tuple[bool, bool, bool],
    call: Call,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the weight and the bias; empty where they are not wanted."""
    features = weight.shape[2 - call.inputs_first]
    input_grad, weight_grad, bias_grad = empty_gradients(grad, weight, wanted, call)
    if wanted[0]:
        input_grad[: bounds[0]] = input_grad[bounds[-1] :] = 0
    for expert, (start, stop) in enumerate(itertools.pairwise(bounds)):
        if wanted[1] and start == stop:
            weight_grad[expert] = 0
        if wanted[2]:
            torch.sum(grad[start:stop], 0, dtype=torch.float32, out=bias_grad[expert])
    groups = _groups(bounds, stacked, features, wanted[1], call) if any(wanted[:2]) else ()
    for expert, rows, saved, own_call in groups:
        both = passes.backward(layer, grad[rows], weight[expert], saved, wanted[:2], own_call)
        if wanted[0]:
            input_grad[rows] = both[0]
        if wanted[1]:
            weight_grad[expert] = both[1]
    return input_grad, weight_grad, bias_grad


def empty_gradients(
    grad: Tensor, weight: Tensor, wanted: tuple[bool, bool, bool], call: Call
) -> tuple[Tensor, Tensor, Tensor]:
    input_shape = grad.shape[0], weight.shape[2 - call.inputs_first]
    weight_dtype = passes.weight_grad_dtype(weight, call)
    return (
        grad.new_empty(input_shape if wanted[0] else 0),
        grad.new_empty(weight.shape if wanted[1] else 0, dtype=weight_dtype),
        grad.new_empty((len(weight), grad.shape[1]) if wanted[2] else 0, dtype=torch.float32),
    )
