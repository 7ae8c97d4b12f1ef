"""The places where a model keeps its parameters and buffers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ._internals import buffers_of, children_of, parameters_of

# Where prune, spectral_norm and the older weight_norm keep the tensor that they replace.
_REPLACEMENT_SUFFIXES = ("_orig", "_g", "_v")


@dataclass(frozen=True)
class Slot:
    """An entry among a module's parameters or buffers. Equality ignores the name."""

    name: str = field(compare=False)
    owner: nn.Module = field(compare=False)
    attribute: str
    is_parameter: bool
    owner_id: int  # modules may define __eq__ and be unhashable

    @property
    def _table(self) -> Any:
        return parameters_of(self.owner) if self.is_parameter else buffers_of(self.owner)

    @property
    def tensor(self) -> Tensor | None:
        table = self._table  # TorchScript's tables have no get()
        return table[self.attribute] if self.attribute in table else None  # noqa: SIM401

    def put(self, tensor: Tensor) -> None:
        self._table[self.attribute] = tensor


def check_module(module: object, caller: str) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"{caller} takes an nn.Module, not {type(module).__name__}.")


def modules_of(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module with the prefix of its tensors' names; a shared one under each of its names."""
    for path, module in root.named_modules(remove_duplicate=False):
        yield f"{path}." if path else "", module


def own_slots(module: nn.Module, prefix: str = "") -> list[Slot]:
    """Includes buffers that are None, as caches are at first, but not such parameters."""
    roles = [(name, True) for name, tensor in parameters_of(module).items() if tensor is not None]
    roles += [(name, False) for name, _ in buffers_of(module).items()]
    return [Slot(prefix + name, module, name, role, id(module)) for name, role in roles]


def slots_of(root: nn.Module) -> list[Slot]:
    return [slot for prefix, module in modules_of(root) for slot in own_slots(module, prefix)]


def unparametrized(name: str) -> str:
    """The name that a tensor will have again once its parametrization is removed."""
    return re.sub(r"\bparametrizations\.([^.]+)\.original\d*$", r"\1", name)


def user_of(slot: Slot) -> str:
    """The prefix of the module whose forward pass uses the tensor."""
    return "".join(unparametrized(slot.name).rpartition(".")[:2])


def slots_behind(root: nn.Module, name: str, prefix: str = "") -> list[Slot]:
    """Where a dotted name's values are stored, also after it was pruned or parametrized."""
    *path, attribute = name.split(".")
    module = root
    for part in path:
        if part not in children_of(module) or children_of(module)[part] is None:
            return []
        module, prefix = children_of(module)[part], f"{prefix}{part}."
    if parametrize.is_parametrized(module, attribute):
        holder = module.get_submodule(f"parametrizations.{attribute}")
        return own_slots(holder, f"{prefix}parametrizations.{attribute}.")
    replacements = (attribute + suffix for suffix in _REPLACEMENT_SUFFIXES)
    return _slots_named(module, [attribute], prefix) or _slots_named(module, replacements, prefix)


def _slots_named(module: nn.Module, names: Iterable[str], prefix: str) -> list[Slot]:
    return [
        Slot(prefix + name, module, name, name not in buffers_of(module), id(module))
        for name in names
        if name in buffers_of(module)
        or (name in parameters_of(module) and parameters_of(module)[name] is not None)
    ]
