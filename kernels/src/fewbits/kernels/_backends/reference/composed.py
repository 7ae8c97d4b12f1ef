"""Matmuls that are defined by a simpler one, which they take as their first argument.

With the reference's they are the specification. Another back end passes its own, for the cases
that it has no kernel for.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..._activations import InputRounding
from ..._packed import PackedMatrix
from .activations import round_input

ExactLinear = Callable[[Tensor, PackedMatrix, Tensor | None, Tensor], None]
RoundedLinear = Callable[[Tensor, PackedMatrix, Tensor | None, Tensor, InputRounding], None]


def round_then_multiply(
    linear: ExactLinear,
    x: Tensor,
    packed: PackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    rounding: InputRounding,
) -> None:
    wide = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    rounded = torch.empty_like(x, dtype=torch.float32)
    round_input(x, rounding, rounded)
    linear(rounded, packed, bias, wide)
    out.copy_(wide)


def require_experts(lowest: int, highest: int, num_experts: int) -> None:
    if lowest < 0 or highest > num_experts:
        raise IndexError(
            f"grouped_linear: experts must be from 0 to {num_experts}, which stands for none, but "
            f"they are from {lowest} to {highest}."
        )


def expert_by_expert(
    linear: ExactLinear,
    rounded: RoundedLinear,
    x: Tensor,
    packed: PackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    rounding: InputRounding | None,
    experts: Tensor,
    num_experts: int,
) -> None:
    """One matmul for each expert that has rows. On a GPU it waits once, to learn which do."""
    ids, order = experts.sort(stable=True)
    used, counts = (column.tolist() for column in ids.unique_consecutive(return_counts=True))
    require_experts(used[0], used[-1], num_experts)
    inputs = x.index_select(0, order // (len(experts) // len(x)))
    results, height = torch.empty_like(out), packed.rows // num_experts
    for index, rows, result in zip(used, inputs.split(counts), results.split(counts), strict=True):
        if index == num_experts:
            result.zero_()
            continue
        weight = packed.slice_rows(index * height, (index + 1) * height)
        addend = None if bias is None else bias[index]
        if rounding is None:
            linear(rows, weight, addend, result)
        else:
            rounded(rows, weight, addend, result, rounding.of_expert(index))
    out.index_copy_(0, order, results)
