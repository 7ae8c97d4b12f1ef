"""The least time that this machine allows for a piece of work."""

from __future__ import annotations

import functools
import timeit

import torch
from timing import COLD_BYTES, Times, Work, cycling
from torch import Tensor

LIMIT = "the hardware's limit"
READING, COPYING = "reading the bytes of", "copying the bf16 weight"


@functools.cache
def _memory() -> Tensor:
    return torch.ones(COLD_BYTES // 4)


def reading(nbytes: int) -> Work:
    """A candidate that only sums this many bytes, which are not in the cache."""
    parts = _memory().split(nbytes // 4)
    return cycling(torch.sum, parts[:-1] or parts)


def limit(nbytes: float) -> Times:
    """An entry for a table of times: reading these bytes at the best rate that torch reaches."""
    seconds = min(timeit.repeat(_memory().sum, number=1, repeat=20))
    return {LIMIT: 1e3 * seconds * nbytes / _memory().nbytes}
