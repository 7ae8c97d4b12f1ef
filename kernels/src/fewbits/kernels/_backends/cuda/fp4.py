"""The casts of FP4 training."""

from __future__ import annotations

from torch import Tensor

from ..._packed import PackedMatrix
from ..structs import NO_SCHEME, describe_scheme
from ..training_args import HADAMARD, Fp4Cast
from . import driver
from .launch import (
    CAST_FP4,
    HADAMARD_MAXIMA,
    REDUCTION_BYTES,
    THREADS,
    WARP,
    WARPS,
    Config,
    Launch,
    ceil_div,
    is_aligned,
    key_arguments,
)

_REORDERING_BYTES = 5 * WARPS * (WARP + 4) * 4  # four words of codes and a scale, in padded rows


def hadamard_maxima(x: Tensor, out: Tensor) -> None:
    gpu, (rows, cols) = driver.gpu_of(x.device), x.shape
    config = Config(NO_SCHEME, gpu.arch, x.dtype, is_aligned(cols, x))
    grid = gpu.grid(ceil_div(rows, HADAMARD) * ceil_div(cols * x.element_size(), 16))
    driver.run(Launch(HADAMARD_MAXIMA, config, grid, REDUCTION_BYTES), x.device, x, out, rows, cols)


def cast_fp4(x: Tensor, job: Fp4Cast, out: PackedMatrix) -> None:
    gpu, aligned = driver.gpu_of(x.device), is_aligned(out.cols, x, out.codes)
    scheme = describe_scheme(out.scheme._spec)
    config = Config(scheme, gpu.arch, x.dtype, aligned, stochastic=job.key is not None)
    threads = out.scales.numel()
    if job.transposed or out.scheme.block[0] != 1:
        threads = ceil_div(out.rows, WARP) * ceil_div(out.scales.shape[1], WARPS) * THREADS
    launch = Launch(CAST_FP4, config, gpu.grid(threads), _REORDERING_BYTES)
    tensors = x, job.amax, out.codes, out.scales, out.global_scale
    numbers = *x.shape, out.cols, job.transposed, job.hadamard, *job.origin
    driver.run(launch, x.device, *tensors, *key_arguments(job.key), *numbers)
