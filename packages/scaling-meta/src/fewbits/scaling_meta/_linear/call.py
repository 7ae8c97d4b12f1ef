"""The arguments of a layer's two passes, and what the first saves for the second."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _internals
from .recipes import RECIPES, WHOLE


class Call(NamedTuple):
    """The arguments of a call that are not tensors. Both passes get them."""

    recipe: str
    dtype: torch.dtype
    inputs_first: bool  # the weight is [in, out]
    training: bool
    delayed: bool  # the scales come from the history, which this call will add to
    splits: str  # "axis=group," for each process group that holds parts of tokens, in or out
    stream: int = 0  # keeps apart the noise of one layer's matrices, such as its experts

    def groups_of(self, role: str) -> tuple[list[Any], list[Any]]:
        """The process groups that split an operand's rows, and those that split its columns."""
        if not self.splits:
            return [], []
        weight = ("in", "out") if self.inputs_first else ("out", "in")
        down, across = {"input": ("tokens", "in"), "ograd": ("tokens", "out")}.get(role, weight)
        return self._groups(down), self._groups(across)

    def _groups(self, axis: str) -> list[Any]:
        pairs = (split.split("=", 1) for split in self.splits.split(",") if split)
        return [_internals.process_group_named(name) for of, name in pairs if of == axis]


class Saved(NamedTuple):
    codes: Tensor  # of the input's transpose
    scales: Tensor
    # With one scale for a tensor: the weight's inverse scale, and the amax of the input and of the
    # weight. With a global scale: that of the codes.
    statistics: Tensor


def empty_saved(like: Tensor, tokens: int, features: int, keep: bool, call: Call) -> Saved:
    recipe = RECIPES[call.recipe]
    scheme, shape = recipe.input, (features, recipe.saved_cols(tokens)) if keep else (0, 0)
    statistics = 3 if scheme.block == WHOLE else int(keep and scheme.has_global_scale)
    return Saved(
        like.new_empty(scheme.codes_shape(*shape), dtype=torch.uint8),
        like.new_empty(scheme.scales_shape(*shape), dtype=scheme.scale_dtype),
        like.new_empty(statistics, dtype=torch.float32),
    )
