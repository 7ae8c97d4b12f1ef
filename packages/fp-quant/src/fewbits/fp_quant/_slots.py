"""Finds and replaces a model's parameters and buffers, and keeps tied weights tied."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from ._internals import is_managed_by_fsdp, is_persistent, own_parameters, own_tensors
from ._tensor.quantized import QuantizedTensor


@dataclass(frozen=True)
class Slot:
    """One place where a module holds a parameter or a buffer."""

    name: str
    module: nn.Module
    attribute: str

    @property
    def is_parameter(self) -> bool:
        return self.attribute in own_parameters(self.module)

    @property
    def is_persistent(self) -> bool:
        return is_persistent(self.module, self.attribute)

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = getattr(self.module, self.attribute)
        return tensor

    def put(self, tensor: Tensor) -> None:
        setattr(self.module, self.attribute, tensor)


def slots_of(model: nn.Module, operation: str) -> list[Slot]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operation}: the model must be an nn.Module, not {type(model).__name__}.")
    return [
        Slot(f"{prefix}.{attribute}" if prefix else attribute, module, attribute)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for attribute, tensor in own_tensors(module).items()
        if tensor is not None
    ]


def refuse_shards(slots: Iterable[Slot], operation: str) -> None:
    for slot in slots:
        if hasattr(slot.tensor, "device_mesh"):
            raise ValueError(
                f"{operation}: {slot.name!r} is sharded. Do this before fully_shard, or load the "
                "full state dict into a model that is not sharded."
            )


def warn_of_fsdp(slots: Iterable[Slot], operation: str) -> None:
    for slot in slots:
        if slot.is_parameter and is_managed_by_fsdp(slot.module):
            warnings.warn(
                f"{operation}: {slot.name!r} is under FSDP, whose shards this does not change, and "
                "which puts them back when it reshards. Do this before fully_shard.",
                stacklevel=2,
            )
            return


def tied_groups(slots: Iterable[Slot]) -> list[list[Slot]]:
    """The slots that hold each distinct tensor, in order of first appearance."""
    groups: dict[int, list[Slot]] = {}
    for slot in slots:
        groups.setdefault(id(slot.tensor), []).append(slot)
    return list(groups.values())


# A quantized weight is always frozen. Its module remembers which were frozen before that.
_FROZEN = "_fewbits_frozen_weights"


def remember_if_frozen(group: list[Slot]) -> None:
    trainable = was_trainable(group[0])
    for slot in group:
        if trainable:
            vars(slot.module).get(_FROZEN, set()).discard(slot.attribute)
        else:
            vars(slot.module).setdefault(_FROZEN, set()).add(slot.attribute)


def install_quantized(group: list[Slot], weight: Tensor) -> None:
    remember_if_frozen(group)
    parameter = nn.Parameter(weight, requires_grad=False)
    for slot in group:
        slot.put(parameter if slot.is_parameter else weight)


def install_plain(group: list[Slot], weight: Tensor) -> None:
    trainable = was_trainable(group[0])
    parameter = nn.Parameter(weight, requires_grad=trainable)
    for slot in group:
        vars(slot.module).get(_FROZEN, set()).discard(slot.attribute)
        slot.put(parameter if slot.is_parameter else weight)


def was_trainable(slot: Slot) -> bool:
    """Whether the slot's tensor needs gradients, or did before it was quantized."""
    if isinstance(slot.tensor, QuantizedTensor):
        return slot.attribute not in vars(slot.module).get(_FROZEN, ())
    return slot.tensor.requires_grad
