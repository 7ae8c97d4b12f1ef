"""The casts of FP8 training, and the AdamW step."""

from __future__ import annotations

import struct

from torch import Tensor

from ..structs import NO_SCHEME, describe_scheme
from ..training_args import TILE, AdamStep, Cast
from . import driver
from .launch import (
    ADAMW_STEP,
    CAST_TILES,
    THREADS,
    TILE_MAXIMA,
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


def adamw(param: Tensor, grad: Tensor, codes: Tensor, squares: Tensor, step: AdamStep) -> None:
    gpu, count = driver.gpu_of(param.device), param.numel()
    tensors = param, grad, codes, squares
    config = Config(NO_SCHEME, gpu.arch, param.dtype, is_aligned(count, *tensors))
    launch = Launch(ADAMW_STEP, config, gpu.grid(ceil_div(count, 8)))
    driver.run(launch, param.device, *tensors, count, *struct.unpack("=5q", step.pack()))
