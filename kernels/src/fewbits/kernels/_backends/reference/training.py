"""The casts of FP8 training and the AdamW step in plain PyTorch: their specification."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._formats import E4M3, FloatFormat
from ..._key import WORD
from ..._packed import PackedMatrix
from ..training_args import EACH_ROW, AdamStep, AdamTensors, Cast
from . import codec
from .streams import PIECE, multiply

_HALF = FloatFormat(5, 10, "ieee")
_LARGEST_GRADIENT = 2.0**63


def maxima(x: Tensor, lines: Tensor | None, largest: Tensor) -> None:
    magnitudes = x.abs()
    largest.copy_(magnitudes.amax())
    if lines is not None:
        lines.copy_(torch.cat([magnitudes.amax(1), magnitudes.amax(0)]))


def fitting_scale(amax: Tensor, fmt: FloatFormat) -> Tensor:
    """The largest power of two, up to 2^126, that keeps amax within the format."""
    top = amax.new_full((), fmt.max).view(torch.int32)
    exponent = ((top - amax.abs().view(torch.int32)) >> 23).clamp(max=126)
    return codec.power_of_two(exponent).masked_fill(~amax.isfinite(), torch.nan)


def _cast_one(x: Tensor, given: Tensor | None, is_scale: bool, out: PackedMatrix) -> None:
    fmt, (rows, cols) = out.scheme.element, x.shape
    height, width = map(min, out.scheme._sides, x.shape)
    blocks = F.pad(x.float().abs(), (0, -cols % width, 0, -rows % height))
    blocks = blocks.reshape(-1, height, blocks.shape[1] // width, width)
    source = blocks.amax((1, 3), keepdim=True) if given is None else given.view(-1, 1, 1, 1)
    scale = source if is_scale else fitting_scale(source, fmt)
    inverse = (torch.ones_like(scale) / scale).masked_fill(scale.isnan(), torch.nan)
    stored = inverse if out.scales.is_floating_point() else inverse.view(torch.int32) >> 23
    out.scales.copy_(stored.view(out.scales.shape))
    scaled = (blocks * scale + (blocks - blocks)).flatten(2).flatten(0, 1)[:rows, :cols]
    codes = codec.magnitude_code(scaled.nan_to_num(0.0), fmt, None)
    out.codes.copy_(codec.with_sign(codes.masked_fill(scaled.isnan(), fmt._magnitude_mask), x, fmt))


def cast(x: Tensor, job: Cast, largest: Tensor) -> None:
    largest.copy_(x.abs().amax())
    for_rows = for_cols = job.given
    if job.given is not None and job.scheme.block == EACH_ROW:
        for_rows, for_cols = job.given.split(list(x.shape))
    if job.straight is not None:
        _cast_one(x, for_rows, job.given_is_scale, job.straight)
    if job.transposed is not None:
        _cast_one(x.T, for_cols, job.given_is_scale, job.transposed)


def _rounding_noise(counter: Tensor) -> Tensor:
    counter = multiply(counter ^ counter >> 16, 0x7FEB352D)[1]
    counter = multiply(counter ^ counter >> 15, 0x846CA68B)[1]
    return counter ^ counter >> 16


def moment_unit(squares: Tensor) -> Tensor:
    """The power of two nearest to the root of each second moment: the first moment's unit."""
    return codec.power_of_two((squares.float().view(torch.int32) >> 24 & 0x7F) - 63)


def _stochastic_bf16(value: Tensor, noise: Tensor) -> Tensor:
    rounded = ((value.view(torch.int32) + noise.int()) >> 16 << 16).view(torch.float32)
    return rounded.masked_fill(value.isnan(), torch.nan)


def _stochastic_e4m3(value: Tensor, noise: Tensor) -> Tensor:
    magnitude = value.abs().nan_to_num(E4M3.max).clamp(max=E4M3.max)
    lifted = (magnitude + magnitude.clamp(min=E4M3.min_normal)).view(torch.int32)
    lowest = value.new_full((), E4M3.min_normal).view(torch.int32)
    return (lifted - lowest + (noise >> 12)) >> 20 | (value < 0).int() << 7


def _stochastic_value(value: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float32:
        return value
    noise = multiply(noise, 0x9E3779B9)[1]
    if dtype == torch.bfloat16:
        return _stochastic_bf16(value, noise >> 16)
    rounded = codec.decode(codec.encode(value, _HALF, noise), _HALF)
    return torch.where(value.abs() <= _HALF.max, rounded, value)


def adamw(tensors: AdamTensors, step: AdamStep) -> None:
    for param, grad, codes, squares, noise in zip(*tensors, strict=True):
        _step_one(param.detach(), grad, codes, squares, noise, step.in_fp32())


def _step_one(
    param: Tensor, grad: Tensor, codes: Tensor, squares: Tensor, noise_start: int, step: AdamStep
) -> None:
    for start in range(0, param.numel(), PIECE):
        p, g, m, v = (t.view(-1)[start : start + PIECE] for t in (param, grad, codes, squares))
        g = g.float()
        if step.l2:
            g = g + p.float() * step.l2
        g = g.clamp(-_LARGEST_GRADIENT, _LARGEST_GRADIENT) + (g - g)
        first = codec.decode(m.int(), E4M3) * moment_unit(v) * step.beta1 + g * step.rest1
        second = v.float() * step.beta2 + g * step.rest2 * g
        # Not every build of torch rounds an fp32 root correctly.
        root = second.sqrt() if second.is_mps else second.double().sqrt().float()
        update = first / (root * step.correction2 + step.eps)
        index = torch.arange(start, start + len(p), device=p.device)
        noise = _rounding_noise((index + (noise_start & WORD)) & WORD)
        v.copy_(_stochastic_bf16(second, noise & 0xFFFF))
        m.copy_(_stochastic_e4m3(first / moment_unit(v), noise))
        p.copy_(_stochastic_value(p.float() * step.decay - update * step.step_size, noise, p.dtype))
