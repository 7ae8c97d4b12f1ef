"""Asks Linux to keep weights in huge pages, from which a virtual machine reads far faster."""

from __future__ import annotations

import collections
import ctypes
import os
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

_PAGE = 2 << 20
_MADV_COLLAPSE = 25  # from Linux 6.1 on; an older one refuses it
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_FIRST_PROCESS = os.getpid()


def full_pages(spans: Iterable[tuple[int, int]]) -> list[int]:
    """The huge pages that are mostly filled by these addresses and sizes."""
    filled = collections.Counter[int]()
    for start, size in spans:
        for page in range(start & -_PAGE, start + size, _PAGE):
            filled[page] += min(start + size, page + _PAGE) - max(start, page)
    return [page for page, size in filled.items() if size >= _PAGE * 3 // 4]


def use_huge_pages(tensors: Iterable[Tensor]) -> None:
    """No address or value changes, and a refusal costs only speed. Doing it again is quick."""
    # A forked child would get its own copy of the weights that it shares with its parent.
    if os.getpid() != _FIRST_PROCESS or not _SETTING.exists() or "[never]" in _SETTING.read_text():
        return
    madvise = ctypes.CDLL(None).madvise
    for page in full_pages({(tensor.data_ptr(), tensor.nbytes) for tensor in tensors}):
        madvise(ctypes.c_void_p(page), ctypes.c_size_t(_PAGE), _MADV_COLLAPSE)
