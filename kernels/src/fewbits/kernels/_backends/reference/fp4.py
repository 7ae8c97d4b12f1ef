"""The casts of FP4 training in plain PyTorch: their specification.

Scales and nearest codes take the same fp32 operations as Transformer Engine's, and so its bits.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._formats import E2M1, E4M3, E8M0
from ..._packed import PackedMatrix
from ..draw import rounding_draw
from ..training_args import HADAMARD, Fp4Cast
from . import codec
from .quantization import global_scale_for
from .streams import words
from .training import fitting_scale

# Transformer Engine's signs. Bit i is set where value i is negated before the transform.
_SIGNS = 0xD7E8


def _rotated(lines: Tensor) -> Tensor:
    """The orthogonal Hadamard transform of each run of 16 in a row, which zeros make whole."""
    factors = lines.new_tensor([-0.25 if _SIGNS >> i & 1 else 0.25 for i in range(HADAMARD)])
    padded = F.pad(lines, (0, -lines.shape[1] % HADAMARD))
    values = padded.reshape(len(lines), -1, HADAMARD) * factors
    for stride in 1, 2, 4, 8:
        a, b = values.unflatten(2, (-1, 2, stride)).unbind(3)
        values = torch.stack([a + b, a - b], 3).flatten(2)
    return values.flatten(1)


def hadamard_maxima(x: Tensor, out: Tensor) -> None:
    out[0], out[1] = x.abs().amax(), _rotated(x.T.float()).abs().amax()


def _scales(amax: Tensor, global_scale: Tensor | None, round_up: bool) -> tuple[Tensor, Tensor]:
    """The code of each block's scale, and what multiplies its values: NaN if it is not finite."""
    if global_scale is None:
        multiplier = fitting_scale(amax, E2M1)
        codes = 2 * E8M0.bias - (multiplier.view(torch.int32) >> 23)
        return codes.masked_fill(multiplier.isnan(), E8M0._magnitude_mask), multiplier
    one = torch.ones_like(global_scale)
    wanted = amax * (global_scale * (one / (one * E2M1.max)))
    _, codes = codec.round_magnitude(wanted.nan_to_num(0.0), E4M3)
    if round_up:
        codes += codec.decode(codes, E4M3) < wanted.clamp(max=E4M3.max)
    codes = codes.masked_fill(~wanted.isfinite(), E4M3._magnitude_mask)
    multiplier = one / (codec.decode(codes, E4M3) * (one / global_scale))
    return codes, multiplier.clamp(max=torch.finfo(torch.float32).max)


def _stochastic_codes(scaled: Tensor, job: Fp4Cast) -> Tensor:
    """Rounds up with the probability that removes the bias, to 16 bits."""
    (rows, cols), (row, col), draw = scaled.shape, job.origin, rounding_draw(job.key)
    assert draw is not None
    pairs = words(draw, range(row, row + rows), range(col // 2, (col + cols) // 2), scaled.device)
    noise = torch.stack([pairs & 0xFFFF, pairs >> 16], 2).flatten(1).int()
    # This sum has the code in its top bits, for subnormals too, and the remainder below.
    clamped = scaled.clamp(max=E2M1.max)
    lifted = (clamped + clamped.clamp(min=1.0)).view(torch.int32) - (127 << 23)
    return (lifted + (noise << 6)) >> 22


def cast_fp4(x: Tensor, job: Fp4Cast, out: PackedMatrix) -> None:
    lines = (x.T if job.transposed else x).float()
    lines = _rotated(lines) if job.hadamard else lines
    height, width = out.scheme._sides
    padded = F.pad(lines, (0, -out.cols % width, 0, -out.rows % height))
    blocks = padded.reshape(-1, height, padded.shape[1] // width, width)
    if out.global_scale is not None:
        assert job.amax is not None
        out.global_scale.copy_(global_scale_for(job.amax.abs(), out.scheme))
    amax = blocks.abs().amax((1, 3), keepdim=True)
    scale_codes, multiplier = _scales(amax, out.global_scale, round_up=job.key is not None)
    out.scales.copy_(scale_codes.view(out.scales.shape))
    scaled = (blocks.abs() * multiplier).reshape(padded.shape)
    if job.key is None:
        codes = codec.round_magnitude(scaled.nan_to_num(0.0), E2M1)[1]
    else:
        codes = _stochastic_codes(scaled.nan_to_num(0.0), job)
    codes = codec.with_sign(codes, padded, E2M1).masked_fill(scaled.isnan(), 0)
    out.codes.copy_(codec.pack(codes[: out.rows, : out.cols], E2M1.bits))
