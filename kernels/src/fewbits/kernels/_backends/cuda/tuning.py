"""Where one route of the matmul gives way to the next. kernels/benchmarks/tune.py measures that."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

TABLE = Path(__file__).with_name("tuning.json")


class Tuning(NamedTuple):
    """The defaults come from counting bytes and instructions, and not from measurements."""

    few_tokens: int = 32  # the most that linear_few takes
    fused_tokens: int = 256  # the most that linear_many takes, where cuBLAS can serve
    tile_tokens: int = 256  # the most that must share a tile, and so one read of each weight
    wide_tokens: int = 64  # the most that stay on 16-bit tensor cores, where narrower ones serve
    steps_ahead: int = 3  # how early weights are fetched to the cache


def tuning_for(gpu_name: str) -> Tuning:
    return Tuning(**json.loads(TABLE.read_text("utf-8")).get(gpu_name, {}))
