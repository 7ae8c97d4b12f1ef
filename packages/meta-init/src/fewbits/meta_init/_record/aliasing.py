"""Ops that change which bytes a tensor sees, and not the bytes. None of them leaves a record."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._graph.memory import META, BareKernels, Layout, allocate, as_bytes, device_of, storage_of
from .._graph.steps import Cell, Step, Version, refusal
from .._tensor.base import as_deferred, cell_of, defer_value, hollow_storage, resident
from .operators import Kwargs, Op, aten, substitute

SharedValue = Callable[[Tensor], Tensor]


def make_view(op: Op, args: Any, kwargs: Kwargs) -> Any:
    # A view's kernel reads no element, so it can run on the hollow storage.
    with torch.inference_mode(args[0].is_inference()), BareKernels():
        return substitute(Tensor, as_deferred, op(*args, **kwargs))


def change_layout(op: Op, args: Any, kwargs: Kwargs) -> Any:
    """``t_``, ``squeeze_``, ``resize_`` and their like."""
    tensor = args[0]
    twin = Layout.of(tensor).over(allocate(storage_of(tensor).nbytes(), META))
    others = substitute(Tensor, lambda other: torch.empty_like(other, device=META), args[1:])
    op(twin, *others, **kwargs)
    adopt_layout(tensor, twin)
    return tensor


class _Growth(Step):
    __slots__ = ("_nbytes",)

    def __init__(self, version: Version, nbytes: int) -> None:
        super().__init__(reads=[version])
        self._nbytes = nbytes

    def run(
        self, edits: Any, reads: list[UntypedStorage], wanted: Any
    ) -> dict[int, UntypedStorage]:
        old = as_bytes(reads[0])[: self._nbytes]
        return {0: storage_of(torch.cat([old, old.new_zeros(self._nbytes - len(old))]))}


def adopt_layout(tensor: Tensor, model: Tensor) -> None:
    """Follows an op that resized or reshaped ``model``, which stood in for a deferred tensor."""
    cell, layout = cell_of(tensor), Layout.of(model)
    if cell is None or layout == Layout.of(tensor):
        return
    storage = storage_of(tensor)
    if layout.end > cell.nbytes:
        contents = cell.contents
        if isinstance(contents, Version):
            contents = Version(_Growth(contents, layout.end))
            # A hollow storage cannot grow, so the tensor's other views are left behind.
            if cell.nbytes:
                cell.contents = refusal(
                    "resize_ enlarged a storage, and an older view of it was then used. "
                    "Take the view after resizing."
                )
        elif contents.nbytes() < layout.end:
            old_size = contents.nbytes()
            as_bytes(contents.resize_(layout.end))[old_size:].zero_()
        storage = hollow_storage(Cell(contents, layout.end, cell.device))
    tensor.set_(storage, layout.offset, layout.shape, layout.strides)


def _lift(_: SharedValue, fresh: Tensor) -> Tensor:
    """``torch.tensor`` and ``torch.from_numpy`` hand their results to this op."""
    if cell_of(fresh) is not None or device_of(fresh) == META or fresh.layout != torch.strided:
        return fresh
    # Memory that cannot be resized is an array's, and either side may still write to it.
    return defer_value(fresh) if storage_of(fresh).resizable() else resident(fresh)


def _setter(op: Op) -> Callable[..., Tensor]:
    def set_(shared_value: SharedValue, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if cell_of(tensor) is None:
            op(tensor, *substitute(Tensor, shared_value, args), **kwargs)
            return tensor
        source = args[0] if args else None
        if isinstance(source, Tensor):
            is_hollow = cell_of(source) is not None
        else:
            is_hollow = hasattr(source, "cell")
        model = op(torch.empty(0, dtype=tensor.dtype, device=device_of(tensor)), *args, **kwargs)
        layout, storage = Layout.of(model), storage_of(model if is_hollow else resident(model))
        return tensor.set_(storage, layout.offset, layout.shape, layout.strides)

    return set_


ALIASING_OPS: dict[Op, Callable[..., Tensor]] = {
    aten.lift_fresh.default: _lift,
    **{op: _setter(op) for op in (getattr(aten.set_, name) for name in aten.set_.overloads())},
}
