"""Finds the ranks that share a scale, and all-reduces their amax values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .. import _internals


def maximum_over(amax: Tensor, groups: Sequence[Any]) -> Tensor:
    """NaN becomes infinity on the way, because a MAX reduction may drop it."""
    if groups:
        amax = amax.nan_to_num(math.inf, math.inf)
    for group in groups:
        dist.all_reduce(amax, dist.ReduceOp.MAX, group)
    return amax


def require_group(operation: str, group: object) -> None:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{operation}: group must be a process group or None, not {group!r}.")


class Replicas:
    """The ranks that hold the same layers, as DDP, FSDP2 and tensor parallelism reveal them.

    Assuming the whole world would hang a pipeline, whose stages hold different layers.
    """

    def __init__(self, given: Any = None) -> None:
        self.given = [] if given is None else [given]
        self._groups = list(self.given)
        self._meshes: list[Any] = []

    def notice(self, mesh: Any) -> None:
        wrapper = _internals.active_ddp_module()
        found = [] if wrapper is None else [wrapper.process_group]
        if mesh is not None and not any(mesh is known for known in self._meshes):
            self._meshes.append(mesh)
            whole = mesh.size() == dist.get_world_size()
            found += [dist.group.WORLD] if whole else mesh.get_all_groups()
        self._groups += [group for group in found if group not in self._groups]

    def groups(self) -> list[Any]:
        if not (self._groups and dist.is_initialized()):
            return []
        whole = [group for group in self._groups if group.size() == dist.get_world_size()]
        return [group for group in whole[:1] or self._groups if group.size() > 1]

    # Process groups can be neither copied nor pickled.
    def __deepcopy__(self, memo: dict[int, Any]) -> Replicas:
        return Replicas(*self.given)

    def __reduce__(self) -> tuple[Any, ...]:
        return Replicas, ()
