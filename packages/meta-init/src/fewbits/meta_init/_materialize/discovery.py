"""Finds every tensor that a module holds, registered or not."""

from __future__ import annotations

import functools
import gc
import sys
import types
from collections import OrderedDict, deque
from typing import Any

import torch
from torch import Tensor, nn

from .._graph.memory import META, device_of
from .._graph.placeholders import cell_of
from .._graph.steps import Cell, Unwritten
from .._internals import (
    MODULE_REGISTRIES,
    DisableTorchFunction,
    buffers_of,
    is_wrapper_subclass,
    non_persistent_buffers_of,
    parameters_of,
)
from .._tensor.base import has_own_dispatch
from .._tensor.deferred import reattach_cell

# How many objects that are neither modules nor containers may lie between a module and a tensor.
# Without a limit, a logger or a trainer would lead to every model in the process.
_MAX_OBJECTS = 3

_CONTAINERS = (list, tuple, dict, set, frozenset, deque, types.CellType, functools.partial)
_DEAD_ENDS = (str, bytes, int, float, type(None), type, types.ModuleType, types.FrameType)
_EMPTIABLE = {OrderedDict, dict, set, list, tuple}
_SCALARS = {str, int, float, bool, type(None)}


class HeldTensor:
    """One tensor, under the first name that leads to it."""

    __slots__ = ("cells", "is_wrapper", "name", "places", "tensor")

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor = name, tensor
        # Where it is a parameter or buffer, as (module, attribute).
        self.places: list[tuple[nn.Module, str]] = []
        self.is_wrapper = has_own_dispatch(type(tensor))
        cell = None if self.is_wrapper else cell_of(tensor)
        if cell is None:
            reattach_cell(tensor)  # in case its class's own ``data`` setter bypassed ours
        self.cells = cells_of(tensor) if cell is None else [cell]

    @property
    def has_no_record(self) -> bool:
        """Whether it is a parameter or buffer on the plain meta device."""
        if not self.places or (self.cells and not self.is_wrapper):
            return False
        with DisableTorchFunction():
            return META in map(device_of, leaves_of(self.tensor))

    @property
    def is_unwritten(self) -> bool:
        return Unwritten in [type(cell.step) for cell in self.cells if cell.nbytes]

    @property
    def is_parameter(self) -> bool:
        return any(name in parameters_of(module) for module, name in self.places)

    @property
    def is_persistent(self) -> bool:
        return any(name not in non_persistent_buffers_of(module) for module, name in self.places)

    @property
    def is_guarded(self) -> bool:
        return any(
            name in vars(module).get("__fewbits__", {}).get("guarded", ())
            for module, name in self.places
        )


def is_dtensor(tensor: Tensor) -> bool:
    """Avoids the slow import of DTensor: if the module is not imported, there is none."""
    distributed: Any = sys.modules.get("torch.distributed.tensor")
    return distributed is not None and isinstance(tensor, distributed.DTensor)


def inner_names(tensor: Tensor) -> list[str]:
    """The attributes in which a wrapper, such as DTensor, keeps its tensors."""
    if not has_own_dispatch(type(tensor)) or not is_wrapper_subclass(tensor):
        return []
    return [
        name for name in tensor.__tensor_flatten__()[0] if isinstance(getattr(tensor, name), Tensor)
    ]


def leaves_of(tensor: Tensor) -> list[Tensor]:
    inner = [leaf for name in inner_names(tensor) for leaf in leaves_of(getattr(tensor, name))]
    return inner or [tensor]


def cells_of(tensor: Tensor) -> list[Cell]:
    """Empty for a real tensor."""
    return [cell for cell in map(cell_of, leaves_of(tensor)) if cell is not None]


class Inventory:
    """Searches breadth first, and registered tensors first, to get the names of ``state_dict``."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._holdings: dict[int, HeldTensor] = {}
        self._seen: dict[int, tuple[object, int]] = {}
        self._pending: deque[tuple[str, Any, int]] = deque()
        self.generators: list[torch.Generator] = []
        with DisableTorchFunction():
            self._add_module("", root)
            while self._pending:
                self._visit(*self._pending.popleft())
        self.holdings = list(self._holdings.values())

    def _add_module(self, prefix: str, root: nn.Module) -> None:
        for path, module in root.named_modules(prefix=prefix):
            if not self._is_new(module, 0):
                continue
            path = f"{path}." if path else ""
            for name, tensor in (*parameters_of(module).items(), *buffers_of(module).items()):
                if tensor is not None:
                    self._add_tensor(path + name, tensor).places.append((module, name))
            for name, value in vars(module).items():
                # Most are settings or empty tables of hooks. A call for each would be slow.
                kind = type(value)
                is_empty = not value if kind in _EMPTIABLE else kind in _SCALARS
                if not is_empty and name not in MODULE_REGISTRIES:
                    self._pending.append((path + name, value, 0))

    def _add_tensor(self, name: str, tensor: Tensor) -> HeldTensor:
        holding = self._holdings.get(id(tensor))
        if holding is None:
            holding = self._holdings[id(tensor)] = HeldTensor(name, tensor)
            inner = inner_names(tensor) if holding.is_wrapper else ()
            for key, value in vars(tensor).items():
                if key not in inner and type(value) not in _SCALARS:
                    self._pending.append((f"{name}.{key}", value, 1))
            if tensor.is_leaf and tensor.grad is not None:
                self._pending.append((f"{name}.grad", tensor.grad, 1))
        return holding

    def _is_new(self, value: object, distance: int) -> bool:
        if id(value) in self._seen and self._seen[id(value)][1] <= distance:
            return False
        self._seen[id(value)] = value, distance
        return True

    def _visit(self, name: str, value: Any, distance: int) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._add_tensor(name, value)
        elif issubclass(kind, torch.Generator):
            self.generators.append(value)
        elif issubclass(kind, nn.Module):
            # A way back to a parent must not bring in all the other layers.
            if id(value) not in self._seen:
                if any(part is self._root for part in value.modules()):
                    self._is_new(value, 0)
                else:
                    self._add_module(name, value)
        elif not _is_dead_end(value) and self._is_new(value, distance):
            distance += not issubclass(kind, _CONTAINERS)
            if distance <= _MAX_OBJECTS and not _is_fsdp_state(kind):
                self._pending.extend((name, part, distance) for part in _parts(value))


def _is_dead_end(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, _DEAD_ENDS) or (kind in _EMPTIABLE and not value)


def _is_fsdp_state(kind: type) -> bool:
    """FSDP's state leads to all other layers, and finds its new parameters when it first runs."""
    return str(kind.__module__).startswith("torch.distributed.")


def _parts(value: Any) -> list[Any]:
    if type(value) is types.FunctionType:  # but not its globals
        parts = [value.__closure__, value.__defaults__, value.__kwdefaults__]
    else:
        parts = gc.get_referents(value)
    return [part for part in parts if not _is_dead_end(part)]
