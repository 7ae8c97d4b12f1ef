"""Launches raw Philox, the uniform and normal fills, and dropout."""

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
    gpu, count = driver.gpu_of(out.device), out.numel() // 4
    config = Config(NO_SCHEME, gpu.arch, torch.float32, is_aligned(0, counter, out))
    launch = Launch(PHILOX_COUNTERS, config, gpu.grid(count))
    driver.run(launch, out.device, counter, out, *key_arguments(key), count)


def random(x: Tensor | None, draw: Draw, out: Tensor) -> None:
    gpu, (rows, cols) = driver.gpu_of(out.device), out.shape
    aligned = is_aligned(cols, out, out if x is None else x) and draw.col_offset % 4 == 0
    config = Config(NO_SCHEME, gpu.arch, out.dtype, aligned)
    launch = Launch(_KERNELS[draw.purpose], config, gpu.grid(rows * ceil_div(cols, 8)))
    numbers = rows, cols, draw.col_offset, *struct.unpack("=5q", draw.constants.pack())
    driver.run(launch, out.device, x, out, draw.row_ids, *key_arguments(draw.key), *numbers)
