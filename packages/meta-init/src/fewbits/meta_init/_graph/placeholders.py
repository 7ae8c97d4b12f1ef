"""Placeholders: plain tensors whose storage has no memory, and carries a Cell instead.

Because the cell is on the storage, views, ties and ``.data =`` share it with no bookkeeping. A
kernel would crash on a placeholder, so it is wrapped as a DeferredTensor before a user sees it.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage

from .._internals import DisableTorchFunction, forbid_data_ptr, has_storage, make_wrapper_subclass
from .memory import Layout, snapshot, storage_of
from .replay import RecentValues, Replay
from .steps import Cell, Version, constant

# Turns a placeholder into a DeferredTensor. That class calls the recorder, which therefore takes
# this function as an argument and does not import it.
Wrap = Callable[[Tensor], Tensor]


def cell_of(tensor: Tensor) -> Cell | None:
    """None for a real tensor. The class cannot tell, since ``.data =`` moves only the storage."""
    with DisableTorchFunction():
        return getattr(storage_of(tensor), "cell", None) if has_storage(tensor) else None


class _NoMemory(Tensor):
    """Only a class with its own dispatch can be given a storage without memory."""

    __torch_dispatch__ = None  # type: ignore[assignment]


def placeholder_storage(cell: Cell) -> UntypedStorage:
    holder = make_wrapper_subclass(_NoMemory, (cell.nbytes,), dtype=torch.uint8, device=cell.device)
    forbid_data_ptr(holder)
    storage = storage_of(holder)
    storage.cell = cell  # type: ignore[attr-defined]
    return storage


def placeholder(version: Version, layout: Layout, nbytes: int, device: torch.device) -> Tensor:
    return layout.over(placeholder_storage(Cell(version, nbytes, device)))


def placeholder_for(real: Tensor, *, shared: bool = False) -> Tensor:
    """Shares a real tensor's memory, or else takes it over: then nobody else may write to it."""
    storage = storage_of(real)
    cell = Cell(storage if shared else constant(storage), storage.nbytes(), storage.device)
    return Layout.of(real).over(placeholder_storage(cell))


def value_of(tensor: Tensor, recent: RecentValues | None, *, shared: bool = False) -> Tensor:
    """Computes a tensor. If ``shared``, the result is the tensor's memory from now on."""
    cell = cell_of(tensor)
    if cell is None:
        return tensor
    contents, layout = cell.contents, Layout.of(tensor)
    if isinstance(contents, Version) and shared:
        contents = cell.contents = Replay([contents], recent).take(contents)
    elif isinstance(contents, Version):
        contents, layout = snapshot(Replay([contents], recent).read(contents), layout)
    return layout.over(contents)
