"""Notices changes between two tokens, when all that must be read has left the caches."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from operator import attrgetter, is_
from typing import Any

from torch import Tensor

from .._backends.cpu import extension
from .._internals import native_objects_of

_form_of = attrgetter("dtype", "shape")
_LINE = 64


def watch(dicts: list[dict[Any, Any]], objects: list[Any]) -> Callable[[], bool]:
    """A quick test that each dict has the very same items, and each object its class and dict."""
    library = extension.load()
    if isinstance(library, str):  # a GPU needs no extension

        def read() -> list[object]:
            items = (part for table in dicts for item in table.items() for part in item)
            return [*items, *map(type, objects), *map(vars, objects)]

        seen = read()
        return lambda: len(now := read()) == len(seen) and all(map(is_, now, seen))
    is_unchanged: Callable[[], bool] = library.module.Watch(dicts, objects).is_unchanged
    return is_unchanged


def _lines_of(tensor: Tensor) -> list[int]:
    """The cache lines that asking for its address is likely to read."""
    spans = zip((id(tensor), *native_objects_of(tensor)), (32, 184, 96), strict=True)
    return [at for start, size in spans for at in range(start & -_LINE, start + size, _LINE)]


class Pinned:
    """Keeps tensors' memory alive, and notices when one moves or is freed."""

    def __init__(self, tensors: Sequence[Tensor], shaped: Sequence[Tensor] = ()) -> None:
        self.tensors, self._shaped = tensors, shaped
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._state = self._read()
        lines = {line for tensor in tensors for line in _lines_of(tensor)}
        self._lines, self._library = array("Q", sorted(lines)).tobytes(), extension.load()

    def _read(self) -> list[object]:
        return [
            *map(Tensor.data_ptr, self.tensors),
            *map(_form_of, self._shaped),
            *map(Tensor.is_contiguous, self._shaped),
        ]

    def is_current(self) -> bool:
        if not isinstance(self._library, str):
            self._library.module.prefetch(self._lines)
        try:
            return self._read() == self._state
        except RuntimeError:  # a tensor without storage
            return False
