"""The least time that this machine allows for a piece of work."""

from __future__ import annotations

import functools
import timeit
from typing import Any, NamedTuple

import torch
from timing import COLD_BYTES, Work

LIMIT = "the hardware's limit"
_SIDE = 1024


class Demand(NamedTuple):
    """Bytes that are read or written once, and floating-point operations."""

    nbytes: float
    operations: float


def limit(nbytes: float, operations: float = 0) -> dict[str, Any]:
    """An entry for a table of times, which ``Hardware.resolve`` turns into one."""
    return {LIMIT: Demand(nbytes, operations)}


def _least(work: Work) -> float:
    return 1e3 * min(timeit.repeat(work, number=1, repeat=6))


class Hardware:
    """The best rates that torch has reached, for each millisecond."""

    bandwidth = arithmetic = 0.0

    def measure(self) -> None:
        """Called between benchmarks, since a single trial could meet a noisy moment."""
        source = torch.ones(COLD_BYTES // 4)
        copy = functools.partial(torch.empty_like(source).copy_, source)
        moving = min(_least(copy) / 2, _least(source.sum))
        self.bandwidth = max(self.bandwidth, source.nbytes / moving)
        for dtype in torch.bfloat16, torch.float32:
            matrix = torch.randn(_SIDE, _SIDE).to(dtype)
            multiplying = _least(functools.partial(torch.mm, matrix, matrix))
            self.arithmetic = max(self.arithmetic, 2 * _SIDE**3 / multiplying)

    def resolve(self, results: Any) -> Any:
        if isinstance(results, Demand):
            return max(results.nbytes / self.bandwidth, results.operations / self.arithmetic)
        if isinstance(results, dict):
            return {name: self.resolve(value) for name, value in results.items()}
        return results
