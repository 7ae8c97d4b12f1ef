"""Ops that change which bytes a tensor views: views, ``resize_`` and ``set_``."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._graph.memory import META, Layout, allocate, as_bytes, device_of, storage_of
from .._graph.placeholders import Wrap, cell_of, placeholder_for, placeholder_storage, value_of
from .._graph.replay import RecentValues
from .._graph.steps import Cell, FunctionStep, Version, unavailable
from .._internals import BareKernels, Op
from .operators import Kwargs, substitute


def make_view(op: Op, args: Any, kwargs: Kwargs, wrap: Wrap) -> Any:
    # A view's kernel reads no element, so it can run on the placeholder's storage.
    with torch.inference_mode(args[0].is_inference()), BareKernels():
        return substitute(Tensor, wrap, op(*args, **kwargs))


def change_layout(op: Op, args: Any, kwargs: Kwargs) -> Any:
    """In-place view ops, such as ``t_``, ``squeeze_`` and ``resize_``."""
    tensor = args[0]
    twin = Layout.of(tensor).over(allocate(storage_of(tensor).nbytes(), META))
    others = substitute(Tensor, lambda other: torch.empty_like(other, device=META), args[1:])
    op(twin, *others, **kwargs)
    adopt_layout(tensor, twin)
    return tensor


def _padded(nbytes: int, storage: UntypedStorage) -> UntypedStorage:
    old = as_bytes(storage)[:nbytes]
    return storage_of(torch.cat([old, old.new_zeros(nbytes - len(old))]))


def adopt_layout(tensor: Tensor, result: Tensor) -> None:
    """Gives a deferred tensor the layout of ``result``, on which the op ran in its place."""
    cell, layout = cell_of(tensor), Layout.of(result)
    if cell is None or layout == Layout.of(tensor):
        return
    storage = storage_of(tensor)
    if layout.end > cell.nbytes:
        contents = cell.contents
        if isinstance(contents, Version):
            contents = Version(FunctionStep(functools.partial(_padded, layout.end), contents))
            # A placeholder's storage cannot grow, so the tensor's other views are left behind.
            if cell.nbytes:
                cell.contents = unavailable(
                    "resize_ enlarged a storage, and an older view of it was then used. "
                    "Take the view after resizing."
                )
        elif contents.nbytes() < layout.end:
            old_size = contents.nbytes()
            as_bytes(contents.resize_(layout.end))[old_size:].zero_()
        storage = placeholder_storage(Cell(contents, layout.end, cell.device))
    tensor.set_(storage, layout.offset, layout.shape, layout.strides)


def lift_fresh(fresh: Tensor, wrap: Wrap) -> Tensor:
    """``torch.tensor`` and ``torch.from_numpy`` hand their results to this op."""
    if cell_of(fresh) is not None or device_of(fresh) == META or fresh.layout != torch.strided:
        return fresh
    # Memory that cannot be resized is a NumPy array's, and either side may still write to it.
    return wrap(placeholder_for(fresh, shared=not storage_of(fresh).resizable()))


def set_storage(op: Op, args: Any, kwargs: Kwargs, recent: RecentValues) -> Tensor:
    """Any overload of ``set_``. A real tensor is never given a placeholder's storage."""
    tensor: Tensor = args[0]
    if cell_of(tensor) is None:
        op(*substitute(Tensor, lambda other: value_of(other, recent, shared=True), args), **kwargs)
        return tensor
    result = op(torch.empty(0, dtype=tensor.dtype, device=device_of(tensor)), *args[1:], **kwargs)
    if cell_of(result) is None:
        result = placeholder_for(result, shared=True)
    layout = Layout.of(result)
    return tensor.set_(storage_of(result), layout.offset, layout.shape, layout.strides)
