"""Maps the elements of a rank's shard to their indices in the global tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewbits.kernels._shared.protocol import is_dtensor

from .._arguments import integer

# The global indices that a shard holds along one dimension, as (first, count) pairs in order.
Runs = list[tuple[int, int]]


def _length(runs: Runs) -> int:
    return sum([count for _, count in runs])


def _chunk(runs: Runs, chunks: int, index: int) -> Runs:
    """torch.chunk's piece, which is empty past the end."""
    size = (_length(runs) + chunks - 1) // chunks
    skip, wanted, piece = size * index, size, []
    for first, count in runs:
        taken = min(count - skip, wanted)
        if taken > 0:
            piece.append((first + skip, taken))
            wanted -= taken
        skip = max(skip - count, 0)
    return piece


class Shard(NamedTuple):
    shape: tuple[int, ...]
    runs: list[Runs]

    def indices(self, dim: int, device: torch.device) -> Tensor:
        parts = [torch.arange(at, at + count, device=device) for at, count in self.runs[dim]]
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts) if parts else torch.arange(0, device=device)

    def rows(self, device: torch.device) -> Tensor:
        """Each local row's index among the rows of the whole tensor."""
        rows = torch.zeros((), dtype=torch.int64, device=device)
        for dim, size in enumerate(self.shape[:-1]):
            rows = rows.unsqueeze(-1) * size + self.indices(dim, device)
        return rows

    def select(self, whole: Tensor) -> Tensor:
        """The local part of a tensor that has this one's leading dimensions."""
        for dim in range(whole.ndim):
            if self.runs[dim] != [(0, self.shape[dim])]:
                whole = whole.index_select(dim, self.indices(dim, whole.device))
        return whole

    def column_blocks(self, local: Tensor) -> list[tuple[Tensor, int]]:
        """Views of adjacent global columns, each with its first column."""
        if not self.shape:
            return [(local.unsqueeze(0), 0)]
        if len(self.runs[-1]) <= 1:
            return [(local, self.runs[-1][0][0] if self.runs[-1] else 0)]
        blocks, start = [], 0
        for first, count in self.runs[-1]:
            blocks.append((local.narrow(-1, start, count), first))
            start += count
        return blocks


def _of_dtensor(operation: str, t: Any) -> tuple[Tensor, Shard]:
    mesh, local = t.device_mesh, t.to_local()
    runs = [[(0, size)] for size in t.shape]
    coordinate = mesh.get_coordinate()
    if coordinate is None:  # This rank is outside the mesh, and holds nothing.
        return local, Shard((0,), [[]])
    for axis, placement in enumerate(t.placements):
        if placement.is_replicate():
            continue
        # FSDP2 over tensor parallelism takes its piece from each of ``split_factor`` parts.
        parts = getattr(placement, "split_factor", None)
        if parts is None and not placement.is_shard():
            raise ValueError(
                f"{operation}: a DTensor placed as {placement} does not hold elements of the "
                "whole tensor. Redistribute it to Shard or Replicate first."
            )
        pieces = []
        for part in range(parts or 1):
            within = _chunk(runs[placement.dim], parts or 1, part)
            pieces += _chunk(within, mesh.size(axis), coordinate[axis])
        runs[placement.dim] = pieces
    expected = tuple([_length(dim) for dim in runs])
    if tuple(local.shape) != expected and (local.numel() or 0 not in expected):
        raise ValueError(
            f"{operation}: the local tensor has shape {tuple(local.shape)}, but {t.placements} of "
            f"{tuple(t.shape)} gives this rank {expected}. For uneven shards, split as torch.chunk "
            "does, and give DTensor.from_local the shape and stride."
        )
    return local, Shard(tuple(t.shape), runs)


def locate(
    operation: str,
    t: Tensor,
    global_shape: Sequence[int] | None = None,
    offset: Sequence[int] | None = None,
) -> tuple[Tensor, Shard]:
    """This rank's local tensor, and where it lies in the global one."""
    if not isinstance(t, Tensor):
        raise TypeError(f"{operation}: expected a tensor, not {type(t).__name__}.")
    if global_shape is None and offset is None:
        if is_dtensor(t):
            return _of_dtensor(operation, t)
        return t, Shard(tuple(t.shape), [[(0, size)] for size in t.shape])
    if is_dtensor(t):
        raise ValueError(f"{operation}: a DTensor knows its place. Omit global_shape and offset.")
    if not isinstance(global_shape, Sequence) or not isinstance(offset, Sequence):
        raise ValueError(
            f"{operation}: a shard needs both global_shape and offset, each with one integer per "
            f"dimension, not {global_shape!r} and {offset!r}."
        )
    shape = tuple(integer(operation, "global_shape", size, least=0) for size in global_shape)
    firsts = tuple(integer(operation, "offset", first, least=0) for first in offset)
    if not len(shape) == len(firsts) == t.ndim or any(
        first + count > size for first, count, size in zip(firsts, t.shape, shape, strict=True)
    ):
        raise ValueError(
            f"{operation}: a shard of shape {tuple(t.shape)} at offset {firsts} does not lie "
            f"within global_shape {shape}."
        )
    return t, Shard(shape, [[run] for run in zip(firsts, t.shape, strict=True)])


def like_dtensor(local: Tensor, template: Any, shape: tuple[int, ...] | None = None) -> Tensor:
    from torch.distributed.tensor import DTensor

    mesh, placements = template.device_mesh, template.placements
    shape = torch.Size(shape or template.shape)
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=shape, stride=stride)
