"""Helpers for raw storages, and Layout, which says how a tensor views one."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._internals import TensorBase, set_conj, set_neg

CPU = torch.device("cpu")
META = torch.device("meta")
_ALIGNMENT = 64


class Layout(NamedTuple):
    """How a tensor reads its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    conjugated: bool = False
    negated: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        geometry = tuple(tensor.size()), tensor.stride(), int(tensor.storage_offset())
        return cls(tensor.dtype, *geometry, tensor.is_conj(), tensor.is_neg())

    @property
    def end(self) -> int:
        """How many bytes its storage must have."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for stride, size in self._steps())
        return (self.offset + last + 1) * self.dtype.itemsize

    def _steps(self) -> list[tuple[int, int]]:
        return [step for step in zip(self.strides, self.shape, strict=True) if step[1] != 1]

    def covers(self, nbytes: int) -> bool:
        """Whether it reaches each byte of such a storage exactly once."""
        reached = 1
        for stride, size in sorted(self._steps()):
            if stride != reached:
                return False
            reached *= size
        return self.offset == 0 and reached * self.dtype.itemsize == nbytes

    def reads_like(self, other: Layout) -> bool:
        """Equality, less the strides that no element depends on."""
        if self._replace(strides=()) != other._replace(strides=()):
            return False
        return 0 in self.shape or self._steps() == other._steps()

    def over(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.strides)
        if self.conjugated:
            set_conj(tensor, True)
        if self.negated:
            set_neg(tensor, True)
        return tensor


# What kernels see, whatever the tensor's class reports.
storage_of: Callable[[Tensor], UntypedStorage] = TensorBase.untyped_storage
device_of: Callable[[Tensor], torch.device] = TensorBase.device.__get__


def allocate(nbytes: int, device: torch.device) -> UntypedStorage:
    return torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()


def return_freed_memory() -> None:
    """glibc keeps freed blocks under 32 MiB, yet seldom reuses them for aligned tensors."""
    if trim := getattr(ctypes.pythonapi, "malloc_trim", None):
        trim(0)


def instances_of(*kinds: type, since: object) -> list[Any]:
    """Searches the heap for objects of exactly these classes that are younger than ``since``."""
    found = gc.get_referrers(*kinds, type(since))
    if not any(each is since for each in found):  # gc.freeze() hid it, and perhaps them
        gc.unfreeze()
        found = gc.get_referrers(*kinds)
        gc.freeze()
    return [each for each in found if type(each) in kinds]


def as_bytes(storage: UntypedStorage) -> Tensor:
    return Layout(torch.uint8, (storage.nbytes(),), (1,)).over(storage)


def snapshot(storage: UntypedStorage, layout: Layout) -> tuple[UntypedStorage, Layout]:
    """Copies the bytes that a layout spans. Strides and alignment stay: rounding follows them."""
    itemsize = layout.dtype.itemsize
    start = layout.offset * itemsize // _ALIGNMENT * _ALIGNMENT
    span = as_bytes(storage)[start : layout.end].clone().untyped_storage()
    return span, layout._replace(offset=layout.offset - start // itemsize)
