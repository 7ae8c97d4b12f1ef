"""Philox itself, the fills and dropout."""

from __future__ import annotations

import struct

import torch
from torch import Tensor

from ..draw import Draw, Purpose
from ..structs import NO_SCHEME
from . import driver
from .launch import (
    DRAW_DROPOUT,
    DRAW_NORMAL,
    DRAW_UNIFORM,
    PHILOX_COUNTERS,
    Config,
    Launch,
    ceil_div,
    is_aligned,
    key_arguments,
)

_KERNELS = {
    Purpose.DROPOUT: DRAW_DROPOUT,
    Purpose.UNIFORM: DRAW_UNIFORM,
    Purpose.NORMAL: DRAW_NORMAL,
}


def philox(counter: Tensor, key: Tensor, out: Tensor) -> None:
    card, count = driver.card_of(out.device), out.numel() // 4
    config = Config(NO_SCHEME, card.arch, torch.float32, is_aligned(0, counter, out))
    launch = Launch(PHILOX_COUNTERS, config, card.grid(count))
    driver.run(launch, out.device, counter, out, *key_arguments(key), count)


def random(x: Tensor | None, draw: Draw, out: Tensor) -> None:
    card, (rows, cols) = driver.card_of(out.device), out.shape
    aligned = is_aligned(cols, out, out if x is None else x) and draw.col_offset % 4 == 0
    config = Config(NO_SCHEME, card.arch, out.dtype, aligned)
    launch = Launch(_KERNELS[draw.purpose], config, card.grid(rows * ceil_div(cols, 8)))
    numbers = rows, cols, draw.col_offset, *struct.unpack("=5q", draw.constants.pack())
    driver.run(launch, out.device, x, out, draw.row_ids, *key_arguments(draw.key), *numbers)
