"""Times candidates, which are our implementation and its baselines, under equal conditions."""

from __future__ import annotations

import ctypes
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Work = Callable[[], Any]
# Takes an input, and returns the work of multiplying it.
Layer = Callable[[Any], Work]
Times = dict[str, float]

# Several times the last-level cache that a few cores can reach.
COLD_BYTES = 256 << 20
_TURN_SECONDS = 0.02


class Repeated(NamedTuple):
    """Work whose one call does the job several times."""

    work: Work
    times: int

    def __call__(self) -> Any:
        return self.work()


def reuse_freed_memory() -> None:
    """Otherwise page faults on fresh outputs would be most of every candidate's time."""
    if sys.platform == "linux":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


def copy_count(nbytes: float) -> int:
    return math.ceil(COLD_BYTES / nbytes)


def cold_copies(make: Callable[[], Any], nbytes: float) -> list[Any]:
    return [make() for _ in range(copy_count(nbytes))]


def cycling(function: Callable[[Any], Any], copies: Sequence[Any]) -> Work:
    """Each call takes the copy that has been out of the cache the longest."""
    turns = itertools.cycle(copies)
    return lambda: function(next(turns))


def _seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_in_turns(candidates: dict[str, Work], rounds: int) -> Times:
    """Median milliseconds. Candidates take short turns, so that a noisy moment hits them all."""
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for work in candidates.values():
        work()
    for index in range(rounds):
        for name, work in candidates.items():
            if index >= 3 and samples[name][0] > 10 * _TURN_SECONDS:
                continue
            turn = [_seconds(work)]
            while sum(turn) < _TURN_SECONDS:
                turn.append(_seconds(work))
            samples[name].append(statistics.median(turn) / getattr(work, "times", 1))
    return {name: 1e3 * statistics.median(turns) for name, turns in samples.items()}
