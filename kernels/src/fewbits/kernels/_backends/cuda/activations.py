"""Launches the rounding of a matmul's input, into the form that each route takes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._activations import INT8_BLOCK, InputRounding
from ..._scheme import Scheme, parse_scheme
from ..structs import ACTIVATION_IDS, describe_scheme
from . import driver
from .launch import REDUCTION_BYTES, ROUND_ROWS, THREADS, Config, Launch, ceil_div, is_aligned
from .tiles import RUN


class Input(NamedTuple):
    """A matrix whose rows are still to be multiplied by ``factors``, if it has any.

    "fp8-block" has a factor for each 128 columns. Codes may also have one-byte ``scales``.
    """

    values: Tensor
    factors: Tensor | None = None
    activations: str | None = None
    scales: Tensor | None = None


def scheme_of(activations: str) -> Scheme:
    """The scheme with the same blocks and scales. int8 has no use for its element format."""
    width = {"int8": INT8_BLOCK, "fp8-block": 128}.get(activations)
    return parse_scheme(f"e4m3-nan:1x{width}:fp32" if width else activations)


def round_input(x: Tensor, rounding: InputRounding, out: Tensor) -> None:
    cols = x.shape[-1]
    _round(x.view(-1, cols), rounding, Input(out.view(-1, cols)))


def as_values(
    x: Tensor, rounding: InputRounding, dtype: torch.dtype, experts: Tensor | None = None
) -> Input:
    """With ``experts``, there is a row for each of them, rounded with that one's input scale.

    Rows of 16-bit values are padded with zeros to whole runs.
    """
    rows, cols = len(x if experts is None else experts), x.shape[1]
    if dtype == torch.float32:
        out = Input(x.new_empty(rows, cols, dtype=dtype))
    else:
        values = x.new_empty(rows, ceil_div(cols, RUN) * RUN, dtype=dtype)
        out = Input(values, _factors(values, rounding, cols), rounding.activations)
    return _round(x, rounding, out, experts)


def as_codes(x: Tensor, rounding: InputRounding, rows: int) -> Input:
    """Rows past those of ``x`` are left as they were allocated."""
    scheme, cols = scheme_of(rounding.activations), x.shape[1]
    codes, scales = x.new_empty(scheme.codes_shape(rows, cols), dtype=torch.uint8), None
    if scheme.scale_dtype == torch.uint8:
        scales = codes.new_empty(scheme.scales_shape(rows, cols))
    out = Input(codes, _factors(codes, rounding, cols), rounding.activations, scales)
    return _round(x, rounding, out)


def _factors(values: Tensor, rounding: InputRounding, cols: int) -> Tensor:
    scheme = scheme_of(rounding.activations)
    across = scheme.scales_shape(1, cols)[1] if scheme.scale is torch.float32 else 1
    return values.new_empty(len(values), across, dtype=torch.float32)


def _round(x: Tensor, rounding: InputRounding, out: Input, experts: Tensor | None = None) -> Input:
    gpu, (name, scale), cols = driver.gpu_of(x.device), rounding, x.shape[1]
    rows, packs = len(x if experts is None else experts), out.values.dtype == torch.uint8
    config = Config(
        describe_scheme(scheme_of(name)._spec),
        gpu.arch,
        x.dtype,
        is_aligned(cols, x, out.values),
        output=torch.float32 if packs else out.values.dtype,
        activations=ACTIVATION_IDS[name],
        packs=packs,
    )
    launch = Launch(ROUND_ROWS, config, gpu.grid(rows * THREADS), REDUCTION_BYTES)
    sizes = rows, cols, cols if packs else out.values.shape[1], rows // len(x)
    tensors = x, scale, experts, out.values, out.scales, out.factors
    driver.run(launch, x.device, *tensors, *sizes, 0 if scale is None else scale.numel())
    return out
