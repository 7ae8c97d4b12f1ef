"""The operands of a grouped matmul's passes."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .._linear.call import Call
from .._linear.state import LayerState


class Group(NamedTuple):
    """Rows are sorted by expert: expert ``e`` has those from ``bounds[e]`` to ``bounds[e + 1]``."""

    layer: LayerState
    weight: Tensor
    bounds: list[int]
    call: Call

    def rows(self, first: int, stop: int) -> slice:
        return slice(self.bounds[first], self.bounds[stop])

    def size(self, expert: int) -> int:
        return self.bounds[expert + 1] - self.bounds[expert]

    def busy_experts(self) -> list[int]:
        return [expert for expert in range(len(self.weight)) if self.size(expert)]
