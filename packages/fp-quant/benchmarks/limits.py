"""The least time that this machine allows for a piece of work."""

from __future__ import annotations

import functools
import timeit
from typing import NamedTuple

import torch
from timing import COLD_BYTES, Times, Work

LIMIT = "the hardware's limit"
_SIDE = 1536


class Rates(NamedTuple):
    """For each millisecond."""

    bytes_moved: float
    operations: float


def _least(work: Work) -> float:
    return 1e3 * min(timeit.repeat(work, number=1, repeat=12))


@functools.cache
def rates() -> Rates:
    """The best that torch does: copying or reading memory, and a bf16 or fp32 matrix product."""
    source = torch.ones(COLD_BYTES // 4)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    matrices = (torch.randn(_SIDE, _SIDE).to(dtype) for dtype in (torch.bfloat16, torch.float32))
    return Rates(
        source.nbytes / min(_least(copy) / 2, _least(source.sum)),
        2 * _SIDE**3 / min(_least(functools.partial(torch.mm, a, a)) for a in matrices),
    )


def limit(nbytes: float, operations: float = 0) -> Times:
    """For reading or writing that many bytes once, or for the arithmetic if that takes longer."""
    return {LIMIT: max(nbytes / rates().bytes_moved, operations / rates().operations)}
