"""What the tensor subclasses share: ordinary storage, and copies that keep class and attributes."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from ._internals import disabled_torch_function, leaf_of_class

PICKLE_VERSION = 1


def check_version(version: object, newest: int, what: str) -> None:
    if type(version) is not int or version not in range(1, newest + 1):
        raise ValueError(
            f"This {what} was stored in format {version!r}, and this release reads formats up to "
            f"{newest}. Upgrade fewbits-dtype-guard."
        )


def has_own_dispatch(tensor: Tensor) -> bool:
    """True for wrapper subclasses such as DTensor, whose class cannot be changed."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def restore_class(tensor: Tensor, kind: type[Tensor], attributes: dict[str, Any]) -> None:
    """Gives class and attributes back to a parameter that torch rebuilt as a bare one."""
    if not has_own_dispatch(tensor):
        tensor.__class__ = kind
        vars(tensor).update(attributes)


class StoredSubclass(Tensor):
    # Ops never reach Python, so they cost nothing extra and return plain tensors.
    __torch_function__ = disabled_torch_function

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = copy.deepcopy(Tensor.detach(self), memo)
        # Entered before the attributes are copied, because they may lead back to this tensor.
        clone = memo[id(self)] = leaf_of_class(type(self), values, self.requires_grad)
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def __reduce_ex__(self, protocol: Any) -> Any:
        arguments = PICKLE_VERSION, type(self), Tensor.detach(self), self.requires_grad
        return _unpickle, arguments, vars(self) or None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


# Stored files name this function and the classes by module: none of them may move.
def _unpickle(version: int, *arguments: Any) -> Tensor:
    check_version(version, PICKLE_VERSION, "tensor")
    match arguments:
        case type() as kind, Tensor() as values, bool(requires_grad) if issubclass(
            kind, StoredSubclass
        ) and (values.is_floating_point() or values.is_complex() or not requires_grad):
            return leaf_of_class(kind, values, requires_grad)
    raise ValueError("This file is damaged: it does not describe a dtype-guard tensor.")


torch.serialization.add_safe_globals([_unpickle])
