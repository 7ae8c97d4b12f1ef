"""The arguments of a random op: a distribution's constants, the key, and row and column ids."""

from __future__ import annotations

import enum
import functools
import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

# The normal quantile is accurate only for intervals with at least this probability.
_LEAST_MASS = 2.0**-80


class Purpose(enum.IntEnum):
    """Goes into the Philox counter, so that each use of a key gets its own bits. As in draw.h."""

    DROPOUT = 0
    UNIFORM = 1
    NORMAL = 2
    ROUNDING = 3


class Constants(NamedTuple):
    """The struct of _include/draw.h. The floats are exact in fp32."""

    shift: float = 0.0
    scale: float = 0.0
    low: float = 0.0
    high: float = 0.0
    below: float = 0.0  # the probability below a normal's interval
    above: float = 0.0
    mass: float = 0.0
    centre: float = 0.0  # below - above, without the cancellation
    threshold: int = 0

    def pack(self) -> bytes:
        return struct.pack("=8fQ", *self)


class Draw(NamedTuple):
    purpose: Purpose
    constants: Constants
    key: Tensor
    row_ids: Tensor | None = None
    col_offset: int = 0


def rounding_draw(key: Tensor | None) -> Draw | None:
    return None if key is None else Draw(Purpose.ROUNDING, Constants(), key.contiguous())


def _in_fp32(operation: str, **fields: float) -> Constants:
    try:
        return Constants(*struct.unpack("=8fQ", Constants(**fields).pack()))  # type: ignore[arg-type]
    except OverflowError:
        raise ValueError(f"{operation}: its parameters are too large for float32.") from None


def _at_least(bound: float, dtype: torch.dtype) -> float:
    """The least number of the dtype that is not below the bound."""
    info = torch.finfo(dtype)
    if abs(bound) > info.max:
        return math.inf if bound > 0 else -info.max if math.isfinite(bound) else bound
    step = 2.0 ** (math.frexp(max(abs(bound), info.smallest_normal))[1] - 1) * info.eps
    return math.ceil(bound / step) * step


def _inner_bounds(operation: str, low: float, high: float, dtype: torch.dtype) -> dict[str, float]:
    """Clamping to these keeps a value within its interval when it is rounded to the dtype."""
    bounds = {"low": _at_least(low, dtype), "high": -_at_least(-high, dtype)}
    if bounds["low"] > bounds["high"]:
        raise ValueError(f"{operation}: {dtype} has no number from {low} to {high}.")
    return bounds


@functools.lru_cache(maxsize=256)
def dropout_constants(p: float) -> Constants:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p must be from 0 to 1, not {p}.")
    threshold = min(round(p * 2**32), 2**32 - 1)
    return _in_fp32("dropout", scale=1 / (1 - p) if p < 1 else 0.0, threshold=threshold)


@functools.lru_cache(maxsize=256)
def uniform_constants(low: float, high: float, dtype: torch.dtype) -> Constants:
    if not -torch.finfo(dtype).max <= low <= high <= torch.finfo(dtype).max:
        raise ValueError(f"uniform_: needs low <= high, both finite in {dtype}, not {low}, {high}.")
    bounds = {"low": low, "high": high}
    if low < high:
        bounds = _inner_bounds("uniform_", low, math.nextafter(high, low), dtype)
    return _in_fp32("uniform_", shift=low, scale=high - low, **bounds)


@functools.lru_cache(maxsize=256)
def normal_constants(
    mean: float, std: float, low: float, high: float, dtype: torch.dtype
) -> Constants:
    if not (math.isfinite(mean) and 0 <= std < math.inf and low < high):
        raise ValueError(
            "normal_: needs a finite mean, a finite std of 0 or more and bounds in order, not "
            f"mean {mean}, std {std} and bounds {low}, {high}."
        )
    if std > 0:
        a, b = ((bound - mean) / std / math.sqrt(2) for bound in (low, high))
    else:
        a, b = -math.inf if low <= mean <= high else math.inf, math.inf
    # erfc keeps a tail's digits, and erf those of the middle.
    near, far = (a, b) if a > 0 else (-b, -a)
    mass = (math.erfc(near) - math.erfc(far) if near > 1 else math.erf(b) - math.erf(a)) / 2
    if mass < _LEAST_MASS:
        raise ValueError(
            f"normal_: with mean {mean} and std {std}, the interval from {low} to {high} has a "
            "probability below 2^-80. Bounds are values, not multiples of std."
        )
    return _in_fp32(
        "normal_",
        shift=mean,
        scale=std,
        below=math.erfc(-a) / 2,
        above=math.erfc(b) / 2,
        mass=mass,
        centre=(math.erf(a) + math.erf(b)) / 2,
        **_inner_bounds("normal_", low, high, dtype),
    )
