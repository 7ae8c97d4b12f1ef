"""Keyed random numbers in plain PyTorch: the specification of the streams.

They are a stored format. Every step is one correctly rounded operation, so all back ends agree.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._key import WORD, words_of
from ..draw import Constants, Draw, Purpose

# Elements that the reference works on at once, which bounds its temporary memory.
PIECE = 1 << 18
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
# log2(1 + t) / t on [0, 1), and z / (2p - 1) as a ratio in w = -log2(4p(1 - p)) on [0, 120], where
# z is the normal quantile of p. Both are minimax fits, good to 7e-8. Lowest powers first.
# fmt: off
_LOG2 = (1.4426899, -0.721165776, 0.478683352, -0.347299635, 0.241861641, -0.137517571,
         0.0520566404, -0.00930856727)
_NUMERATOR = (1.25331402, 0.325936049, 0.0486333147, 0.0049449075, 0.000342916843, 1.60941072e-05,
              1.16271252e-07, 6.82488441e-11)
_DENOMINATOR = (1.0, 0.0785925761, 0.0182843897, 0.00100874924, 8.0598089e-05, 1.49907055e-06,
                3.65329589e-09)
# fmt: on


def multiply(word: Tensor, multiplier: int) -> tuple[Tensor, Tensor]:
    """The high and low words of the product, in steps that cannot overflow int64."""
    upper, lower = word * (multiplier >> 16), word * (multiplier & 0xFFFF)
    return (upper + (lower >> 16)) >> 16, (((upper & 0xFFFF) << 16) + lower) & WORD


def _rounds(counter: Sequence[Tensor], key: Tensor) -> Tensor:
    k0, k1 = words_of(key) if key.is_cpu else key & WORD
    c0, c1, c2, c3 = (word & WORD for word in counter)
    for _ in range(10):
        (high0, low0), (high2, low2) = map(multiply, (c0, c2), _MULTIPLIERS)
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + _KEY_STEPS[0]) & WORD, (k1 + _KEY_STEPS[1]) & WORD
    return torch.stack([c0, c1, c2, c3], -1)


def philox(counter: Tensor, key: Tensor, out: Tensor) -> None:
    pieces = (tensor.view(-1, 4).split(PIECE) for tensor in (counter, out))
    for piece, target in zip(*pieces, strict=True):
        target.copy_(_rounds(piece.unbind(-1), key))


def words(draw: Draw, rows: range, cols: range, device: torch.device) -> Tensor:
    """An int64 matrix of 32 random bits for each element."""
    first, last = cols.start + draw.col_offset, cols.stop - 1 + draw.col_offset
    quads = torch.arange(first // 4, last // 4 + 1, device=device)
    if draw.row_ids is None:
        ids = torch.arange(rows.start, rows.stop, device=device)[:, None]
    else:
        ids = draw.row_ids.view(-1, 1)[rows.start : rows.stop]
    counter = quads, quads >> 32 | int(draw.purpose) << 24, ids, ids >> 32
    return _rounds(counter, draw.key).flatten(1)[:, first % 4 :][:, : len(cols)]


def unit_interval(bits: Tensor) -> Tensor:
    return (bits >> 8).float() * 2.0**-24


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    value = torch.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value


def _standard_normal(bits: Tensor, constants: Constants) -> Tensor:
    # Both tails are measured from their own end, so that neither loses digits.
    up, down = (((b >> 1).float() + 0.5) * 2.0**-31 for b in (bits, WORD - bits))
    below, above = up * constants.mass + constants.below, down * constants.mass + constants.above
    product = (below * above).view(torch.int32)
    fraction = (product & 0x7FFFFF).float() * 2.0**-23
    w = (125 - (product >> 23)).float() - _polynomial(_LOG2, fraction) * fraction
    ratio = _polynomial(_NUMERATOR, w) / _polynomial(_DENOMINATOR, w)
    return ((up - down) * constants.mass + constants.centre) * ratio


def _pieces(rows: int, cols: int) -> Iterator[tuple[range, range]]:
    height = max(PIECE // cols, 1)
    for row in range(0, rows, height):
        for col in range(0, cols, PIECE):
            yield range(rows)[row : row + height], range(cols)[col : col + PIECE]


def random(x: Tensor | None, draw: Draw, out: Tensor) -> None:
    constants = draw.constants
    for rows, cols in _pieces(*out.shape):
        place = slice(rows.start, rows.stop), slice(cols.start, cols.stop)
        bits = words(draw, rows, cols, out.device)
        if x is not None:
            out[place] = x[place].float() * (
                (bits >= constants.threshold).float() * constants.scale
            )
            continue
        uniform = draw.purpose == Purpose.UNIFORM
        value = unit_interval(bits) if uniform else _standard_normal(bits, constants)
        value = value * constants.scale + constants.shift
        value = value.masked_fill(value < constants.low, constants.low)
        out[place] = value.masked_fill(value > constants.high, constants.high)
