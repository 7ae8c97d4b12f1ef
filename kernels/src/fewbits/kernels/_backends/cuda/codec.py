"""The ops that read each element once and write it once."""

from __future__ import annotations

from torch import Tensor

from ..._formats import FloatFormat
from ..._packed import PackedMatrix
from ..draw import Draw
from ..structs import describe_format, describe_scheme
from . import driver
from .launch import (
    DECODE_VALUES,
    DEQUANTIZE_MATRIX,
    ENCODE_VALUES,
    REDUCTION_BYTES,
    Config,
    Kernel,
    Launch,
    ceil_div,
    is_aligned,
    key_arguments,
)


def _elementwise(
    kernel: Kernel, fmt: FloatFormat, values: Tensor, codes: Tensor, stochastic: bool = False
) -> Launch:
    gpu, count = driver.gpu_of(values.device), values.numel()
    config = Config(
        describe_format(fmt),
        gpu.arch,
        values.dtype,
        is_aligned(count, values, codes),
        stochastic=stochastic,
    )
    return Launch(kernel, config, gpu.grid(ceil_div(count, 16)), REDUCTION_BYTES)


def encode(x: Tensor, fmt: FloatFormat, out: Tensor, largest: Tensor, noise: Draw | None) -> None:
    launch = _elementwise(ENCODE_VALUES, fmt, x, out, noise is not None)
    key = key_arguments(None if noise is None else noise.key)
    driver.run(launch, x.device, x, out, largest, *key, x.numel())


def decode(codes: Tensor, fmt: FloatFormat, out: Tensor, largest: Tensor) -> None:
    launch = _elementwise(DECODE_VALUES, fmt, out, codes)
    driver.run(launch, out.device, codes, out, largest, out.numel())


def dequantize(packed: PackedMatrix, out: Tensor) -> None:
    """A bf16 ``out`` of three times the size gets planes whose sum is the fp32 matrix."""
    scheme, cols, codes, scales, global_scale = packed
    gpu, aligned = driver.gpu_of(out.device), is_aligned(cols, codes, out)
    count = packed.rows * cols
    planes = out.numel() // count
    config = Config(describe_scheme(scheme._spec), gpu.arch, out.dtype, aligned, planes=planes)
    # A thread takes four runs of eight elements at a time.
    launch = Launch(DEQUANTIZE_MATRIX, config, gpu.grid(ceil_div(count, 32)))
    driver.run(launch, out.device, codes, scales, global_scale, out, packed.rows, cols)
