"""A grouped matmul in which each expert runs a linear layer's passes on its own rows.

So no scale, block or Hadamard transform spans two experts. This serves every recipe and device.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .._linear import passes
from .._linear.call import Call, Saved
from .._linear.call import empty_saved as empty_saved_of_one
from .group import Group

_ALIGNMENT = 16  # elements, so that cuBLAS takes every expert's part of a saved tensor


def empty_saved(x: Tensor, experts: int, keep: bool, call: Call) -> Saved:
    """Flat tensors with room for what the experts save, however the rows are routed.

    An expert's last block may be short, which costs it at most what a single row would.
    """
    whole, single = (empty_saved_of_one(x, n, x.shape[1], keep, call) for n in (x.shape[0], 1))
    return Saved._make(
        a.new_zeros(a.numel() + experts * (b.numel() + _ALIGNMENT))
        for a, b in zip(whole, single, strict=True)
    )


def _experts(group: Group, saved: Saved, keep: bool) -> Iterator[tuple[int, slice, Saved, Call]]:
    """Each expert that has rows, those rows, its views of the saved tensors, and its call."""
    call, used, host = group.call, [0] * len(saved), torch.empty(0, device="cpu")
    features = group.weight.shape[2 - call.inputs_first]
    # Even a call without rows must advance the noise step.
    for expert in group.busy_experts() or [0]:
        views = []
        for index, part in enumerate(
            empty_saved_of_one(host, group.size(expert), features, keep, call)
        ):
            views.append(saved[index].narrow(0, used[index], part.numel()).view(part.shape))
            used[index] += part.numel() + -part.numel() % _ALIGNMENT
        own_call = call._replace(stream=call.stream + expert)
        yield expert, group.rows(expert, expert + 1), Saved(*views), own_call


def forward(
    group: Group, x: Tensor, bias: Tensor | None, keep: bool, out: Tensor, saved: Saved
) -> None:
    for expert, rows, views, call in _experts(group, saved, keep):
        operands = x[rows], group.weight[expert], None if bias is None else bias[expert]
        out[rows], parts = passes.forward(group.layer, *operands, keep, call)
        for view, part in zip(views, parts, strict=True):
            view.copy_(part)


def backward(
    group: Group, grad: Tensor, saved: Saved, of_input: Tensor | None, of_weight: Tensor | None
) -> None:
    wanted = of_input is not None, of_weight is not None
    for expert, rows, views, call in _experts(group, saved, wanted[1]):
        both = passes.backward(group.layer, grad[rows], group.weight[expert], views, wanted, call)
        if of_input is not None:
            of_input[rows] = both[0]
        if of_weight is not None:
            of_weight[expert] = both[1]
