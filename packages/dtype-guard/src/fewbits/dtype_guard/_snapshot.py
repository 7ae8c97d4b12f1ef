"""Puts back the ties, classes and metadata that torch drops when it replaces a tensor."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ._internals import leaf_of_class
from ._invariant import DTypeInvariantTensor, castable
from ._slots import Slot, slots_of
from ._subclass import StoredSubclass, restore_class


class Snapshot:
    """One tensor as it was before a cast or a load, and every slot that held it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.slots: list[Slot] = []
        self.guarded_dtype: torch.dtype | None = None  # None unless it is guarded
        # Read now, because torch may swap all three inside the same object.
        self._dtype, self._kind, self._attributes = tensor.dtype, type(tensor), dict(vars(tensor))

    def restore(self, *, after_load: bool) -> None:
        held = [slot.tensor for slot in self.slots]
        # Among tied entries of a checkpoint the last one wins, as it does when they are copied in.
        replaced = [tensor for tensor in held if tensor is not None and tensor is not self.tensor]
        tensor = replaced[-1] if replaced else self.tensor
        if after_load and (replaced or tensor.dtype != self._dtype):
            tensor = self._with_guarded_dtype(tensor)
        if issubclass(self._kind, StoredSubclass) and type(tensor) is not self._kind:
            tensor = self._with_class(tensor, may_be_borrowed=after_load and bool(replaced))
        for slot, current in zip(self.slots, held, strict=True):
            if current is not None and current is not tensor:
                slot.put(tensor)

    def _with_guarded_dtype(self, tensor: Tensor) -> Tensor:
        if self.guarded_dtype in (None, tensor.dtype):
            return tensor
        values = castable(tensor.detach()).to(self.guarded_dtype)
        if isinstance(tensor, nn.Parameter):
            values = nn.Parameter(values, tensor.requires_grad)
        if tensor is not self.tensor:
            return values
        torch.utils.swap_tensors(tensor, values)
        return tensor

    def _with_class(self, tensor: Tensor, *, may_be_borrowed: bool) -> Tensor:
        if may_be_borrowed and type(tensor) in (Tensor, nn.Parameter, DTypeInvariantTensor):
            # load_state_dict(assign=True) installs the caller's own objects, which must not change.
            tensor = leaf_of_class(Tensor, tensor, tensor.requires_grad)
        elif may_be_borrowed:
            return tensor
        restore_class(tensor, self._kind, self._attributes)
        return tensor


def take_snapshots(root: nn.Module, guarded: Mapping[Slot, torch.dtype | None]) -> list[Snapshot]:
    """Covers the guarded tensors, and the others whose class is one of this package's."""
    snapshots: dict[int, Snapshot] = {}
    held = [(slot, tensor) for slot in slots_of(root) if (tensor := slot.tensor) is not None]
    for slot, tensor in held:
        if id(tensor) not in snapshots and (slot in guarded or isinstance(tensor, StoredSubclass)):
            snapshots[id(tensor)] = Snapshot(tensor)
    for slot, tensor in held:
        if snapshot := snapshots.get(id(tensor)):
            snapshot.slots.append(slot)
            if slot in guarded:
                snapshot.guarded_dtype = guarded[slot] or tensor.dtype
    return list(snapshots.values())
