"""Launches block quantization.

A thread handles groups of 16 elements, and a team is the threads that share one scale block. A
block that is too large for one team is split into parts, with a launch for each step.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._packed import PackedMatrix
from ..draw import Draw
from ..structs import MAX_CANDIDATES, describe_scheme
from . import driver
from .launch import (
    ENCODE_ODD_BLOCKS,
    PART_ERRORS,
    PART_MAXIMA,
    QUANTIZE_BLOCKS,
    QUANTIZE_PARTS,
    REDUCTION_BYTES,
    THREADS,
    WARP,
    Argument,
    Config,
    Gpu,
    Launch,
    ceil_div,
    is_aligned,
    key_arguments,
)

_GROUP = 16
# A block of more groups would leave the cache between one team's passes over it.
_MAX_TEAM_GROUPS = 8192


def quantize(
    x: Tensor, search: bool, out: PackedMatrix, largest: Tensor, noise: Draw | None
) -> None:
    gpu, (rows, cols), (height, width) = driver.gpu_of(x.device), x.shape, out.scheme._sides
    whole_groups = width % _GROUP == 0
    aligned = whole_groups and is_aligned(cols, x, out.codes)
    config = Config(
        describe_scheme(out.scheme._spec, search),
        gpu.arch,
        x.dtype,
        aligned,
        stochastic=noise is not None,
    )
    key = key_arguments(None if noise is None else noise.key)
    groups = min(height, rows) * ceil_div(min(width, cols), _GROUP)
    if groups > _MAX_TEAM_GROUPS:
        _quantize_in_parts(gpu, config, groups, x, search, out, largest, key)
    else:
        _quantize_in_teams(gpu, config, groups, x, out, largest, key)
    if not whole_groups:
        launch = Launch(ENCODE_ODD_BLOCKS, config, gpu.grid(rows * ceil_div(cols, _GROUP)))
        driver.run(launch, x.device, x, *out[2:], *key, rows, cols)


def _find_largest(gpu: Gpu, x: Tensor, largest: Tensor) -> None:
    """Finds the amax by treating the tensor as one block in one row. The formats are unused."""
    config = Config(
        describe_scheme("e4m3-nan:1xall:fp32"), gpu.arch, x.dtype, is_aligned(x.numel(), x)
    )
    launch = Launch(PART_MAXIMA, config, gpu.grid(ceil_div(x.numel(), _GROUP)), REDUCTION_BYTES)
    driver.run(launch, x.device, x, largest, 1, x.numel())


def _quantize_in_teams(
    gpu: Gpu,
    config: Config,
    groups: int,
    x: Tensor,
    out: PackedMatrix,
    largest: Tensor,
    key: Sequence[Argument],
) -> None:
    if out.global_scale is not None:
        _find_largest(gpu, x, largest)
    team = THREADS if groups >= THREADS else min(1 << (groups - 1).bit_length(), WARP)
    grid = gpu.grid(out.scales.numel() * team)
    launch = Launch(QUANTIZE_BLOCKS, config._replace(team=team), grid, REDUCTION_BYTES)
    driver.run(launch, x.device, x, *out[2:], largest, *key, *x.shape)


def _quantize_in_parts(
    gpu: Gpu,
    config: Config,
    groups: int,
    x: Tensor,
    search: bool,
    out: PackedMatrix,
    largest: Tensor,
    key: Sequence[Argument],
) -> None:
    blocks, device = out.scales.numel(), x.device
    grid = blocks * ceil_div(gpu.grid(blocks * groups), blocks)
    maxima, errors = largest, None
    if blocks == 1 and out.global_scale is None:
        _find_largest(gpu, x, largest)
    else:
        maxima = x.new_zeros(blocks, dtype=torch.float32)
        driver.run(Launch(PART_MAXIMA, config, grid, REDUCTION_BYTES), device, x, maxima, *x.shape)
        torch.maximum(largest, maxima.max(), out=largest)
    if search:
        errors = x.new_zeros((blocks, MAX_CANDIDATES + 1), dtype=torch.int64)
        launch = Launch(PART_ERRORS, config, grid, REDUCTION_BYTES)
        driver.run(launch, device, x, maxima, largest, errors, *x.shape)
    launch = Launch(QUANTIZE_PARTS, config, grid)
    driver.run(launch, device, x, maxima, largest, errors, *out[2:], *key, *x.shape)
