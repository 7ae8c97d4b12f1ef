"""Overrides attributes that Tensor inherits, for as long as any thread needs them."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._internals import METHOD_TABLE_MODULES, TensorBase
from .._record.callers import module_name


class _Override:
    """Shows the original to torch's compiler, whose tables of methods outlive the patch."""

    def __init__(self, name: str, ours: Any) -> None:
        self._ours, self._original = ours, vars(TensorBase)[name]
        if name == "__new__":
            self._original = staticmethod(self._original)

    def __get__(self, instance: Tensor | None, owner: type) -> Any:
        hidden = instance is None and module_name(sys._getframe(1)).startswith(METHOD_TABLE_MODULES)
        return (self._original if hidden else self._ours).__get__(instance, owner)


class _PropertyOverride(_Override):
    def __set__(self, instance: Tensor, value: Tensor) -> None:
        self._ours.__set__(instance, value)


class TensorPatch:
    def __init__(self, **attributes: Any) -> None:
        self._overrides = {
            name: (_PropertyOverride if isinstance(ours, property) else _Override)(name, ours)
            for name, ours in attributes.items()
        }
        self._lock, self._users = threading.Lock(), 0

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._users == 1:
                for name, override in self._overrides.items():
                    setattr(Tensor, name, override)
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    for name in self._overrides:
                        delattr(Tensor, name)
