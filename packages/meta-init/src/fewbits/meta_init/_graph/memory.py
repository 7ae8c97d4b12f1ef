"""Storages, the layouts that make tensors of them, and a way to touch both unobserved."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

_C: Any = torch._C
_Key = _C.DispatchKey

CPU = torch.device("cpu")
META = torch.device("meta")
_ALIGNMENT = 64

_INCLUDED = _C.DispatchKeySet(_Key.BackendSelect)
_EXCLUDED = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_Key.Python)
for _kept in _Key.Conjugate, _Key.Negative, _Key.ZeroTensor:
    _EXCLUDED = _EXCLUDED.remove(_kept)


class BareKernels:
    """Inside, ops go straight to their kernels: no modes, subclasses, autograd or autocast."""

    def __enter__(self) -> None:
        self._keys = _C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED)
        self._functions = _C.DisableTorchFunction()
        self._keys.__enter__()
        self._functions.__enter__()

    def __exit__(self, *error: object) -> None:
        self._functions.__exit__(*error)
        self._keys.__exit__(*error)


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
            _C._set_conj(tensor, True)
        if self.negated:
            _C._set_neg(tensor, True)
        return tensor


def storage_of(tensor: Tensor) -> UntypedStorage:
    storage: UntypedStorage = _C.TensorBase.untyped_storage(tensor)
    return storage


def device_of(tensor: Tensor) -> torch.device:
    """The device that kernels see, whatever the tensor's class reports."""
    device: torch.device = _C.TensorBase.device.__get__(tensor)
    return device


def allocate(nbytes: int, device: torch.device) -> UntypedStorage:
    return torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()


@functools.cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def return_freed_memory() -> None:
    """glibc keeps freed blocks under 32 MiB, yet seldom reuses them for aligned tensors."""
    if trim := _malloc_trim():
        trim(0)


def as_bytes(storage: UntypedStorage) -> Tensor:
    return Layout(torch.uint8, (storage.nbytes(),), (1,)).over(storage)


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    return as_bytes(storage).clone().untyped_storage()


def snapshot(storage: UntypedStorage, layout: Layout) -> tuple[UntypedStorage, Layout]:
    """Copies the bytes that a layout spans. Strides and alignment stay: rounding follows them."""
    itemsize = layout.dtype.itemsize
    start = layout.offset * itemsize // _ALIGNMENT * _ALIGNMENT
    span = as_bytes(storage)[start : layout.end].clone().untyped_storage()
    return span, layout._replace(offset=layout.offset - start // itemsize)
