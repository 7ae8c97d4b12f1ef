"""The values that a scheme can store: rounding to them, the scales worth trying, and packing."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fewbits.kernels import E8M0, FloatFormat, Scheme, encode, quantize_blocks

from .._tensor.rows import multipliers

_FP32_EXPONENT, _FP32_MANTISSA_BITS = 0x7F800000, 23
_CACHED_ELEMENTS = 1 << 17
_TINY = torch.finfo(torch.float32).tiny


class Rounder:
    """``decode(encode(x))`` in place. The solver calls it once a column, so overhead counts."""

    def __init__(self, fmt: FloatFormat, like: Tensor) -> None:
        self._max, self._min_normal = fmt.max, fmt.min_normal
        self._shift = 1.5 * 2.0 ** (_FP32_MANTISSA_BITS - fmt.mantissa_bits)
        self._mask = like.new_full((), _FP32_EXPONENT, dtype=torch.int32)
        self._binade = torch.empty_like(like)
        self._bits = self._binade.view(torch.int32)

    def __call__(self, x: Tensor, out: Tensor) -> Tensor:
        torch.clamp(x, -self._max, self._max, out=out)
        torch.bitwise_and(out.view(torch.int32), self._mask, out=self._bits)
        binade = self._binade.clamp_(min=self._min_normal)
        # Adding a large number makes fp32 itself drop the bits that the format lacks.
        return out.add_(binade, alpha=self._shift).sub_(binade, alpha=self._shift)


def _candidates(amax: Tensor, scheme: Scheme, divisor: Tensor | None) -> Tensor:
    """Stored scales from a little below the published rule's to nearly twice it."""
    fmt, top = scheme.scale, scheme.element.max
    if not isinstance(fmt, FloatFormat):
        ratios = torch.exp2(torch.arange(-1, 8).to(amax) / 8)
        return (ratios[:, None] * (amax / top)).clamp_(min=_TINY)
    if fmt == E8M0:
        first = (amax.view(torch.int32) >> _FP32_MANTISSA_BITS) - math.floor(math.log2(top))
        steps, lowest = torch.arange(2, device=amax.device), 0
    else:
        assert divisor is not None
        first = encode(amax / top * divisor, fmt).int()
        steps, lowest = torch.arange(-2, (1 << fmt.mantissa_bits) - 1, device=amax.device), 1
    return (first + steps[:, None]).clamp_(lowest, fmt._max_code).to(torch.uint8)


def best_scales(
    block: Tensor, importance: Tensor, scheme: Scheme, divisor: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Stored scales and their multipliers, one for each row, with the least weighted squared error.

    ``block`` is [width, rows], and ``importance`` is [width].
    """
    stored = _candidates(block.abs().amax(0), scheme, divisor)
    scales = multipliers(stored, scheme, divisor)
    pieces = []
    for some in scales[:, None].split(max(_CACHED_ELEMENTS // block.numel(), 1)):
        scaled = block / some
        rounded = Rounder(scheme.element, scaled)(scaled, torch.empty_like(scaled))
        squares = scaled.sub_(rounded).square_()
        if scheme.scale == E8M0:
            # The values move on within the block, and one at the top only into saturation.
            squares.addcmul_(squares, rounded.abs_().eq_(scheme.element.max))
        pieces.append(importance[None] @ squares)
    errors = torch.cat(pieces)[:, 0]
    # Relative to the largest scale, so that the weights' magnitude cannot overflow the square.
    best = errors.mul_((scales / scales[-1]).square_()).min(0, keepdim=True).indices
    return stored.gather(0, best)[0], scales.gather(0, best)[0]


def packed_codes(elements: Tensor, fmt: FloatFormat) -> Tensor:
    """The rows of codes for a matrix of the format's own values."""
    # An amax of the format's largest value makes the one scale exactly 1.
    return quantize_blocks(elements, Scheme(fmt, (None, None), E8M0), min_amax=fmt.max)[0].codes
