"""The casts of FP8 training, and the AdamW step."""

from __future__ import annotations

import itertools
import struct

from torch import Tensor

from ..structs import NO_SCHEME, describe_scheme
from ..training_args import TILE, AdamStep, AdamTensors, Cast
from . import driver
from .launch import (
    ADAM_TENSORS,
    ADAMW_STEP,
    CAST_TILES,
    THREADS,
    TILE_MAXIMA,
    Argument,
    Config,
    Kernel,
    Launch,
    ceil_div,
    is_aligned,
)


def _tiled(kernel: Kernel, scheme: bytes, x: Tensor, aligned: bool) -> Launch:
    gpu, (rows, cols) = driver.gpu_of(x.device), x.shape
    grid = gpu.grid(ceil_div(rows, TILE) * ceil_div(cols, TILE) * THREADS)
    return Launch(kernel, Config(scheme, gpu.arch, x.dtype, aligned), grid, TILE * TILE)


def maxima(x: Tensor, lines: Tensor | None, largest: Tensor) -> None:
    launch = _tiled(TILE_MAXIMA, NO_SCHEME, x, is_aligned(x.shape[1], x))
    driver.run(launch, x.device, x, lines, largest, *x.shape)


def cast(x: Tensor, job: Cast, largest: Tensor) -> None:
    aligned = is_aligned(x.shape[1], x)
    outputs: list[Tensor | None] = []
    for out in job.straight, job.transposed:
        outputs += (None, None) if out is None else (out.codes, out.scales)
        aligned &= out is None or is_aligned(out.cols, out.codes)
    launch = _tiled(CAST_TILES, describe_scheme(job.scheme._spec), x, aligned)
    driver.run(launch, x.device, x, job.given, *outputs, largest, job.given_is_scale, *x.shape)


def adamw(tensors: AdamTensors, step: AdamStep) -> None:
    device, numbers = tensors.params[0].device, struct.unpack("=5q", step.pack())
    gpu = driver.gpu_of(device)
    # Threads test their own alignment. So all launches are of one kernel, which compiles or fails
    # before anything has changed.
    config = Config(NO_SCHEME, gpu.arch, tensors.params[0].dtype, aligned=False)
    for first in range(0, len(tensors.params), ADAM_TENSORS):
        places = slice(first, first + ADAM_TENSORS)
        counts = [param.numel() for param in tensors.params[places]]
        unused = ADAM_TENSORS - len(counts)
        counts += [0] * unused
        starts = [0, *itertools.accumulate(ceil_div(count, 8 * THREADS) for count in counts)]
        arguments: list[Argument] = []
        for column in tensors[:4]:
            arguments += *column[places], *[None] * unused
        arguments += *counts, *tensors.noises[places], *[0] * unused, *starts, *numbers
        driver.run(Launch(ADAMW_STEP, config, gpu.grid(starts[-1] * THREADS)), device, *arguments)
