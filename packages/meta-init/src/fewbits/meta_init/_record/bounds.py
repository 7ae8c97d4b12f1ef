"""Proves, without drawing, that ``trunc_normal_`` with wide limits rejects no sample.

It compares its samples with the limits to decide whether to draw again, which would force the draw
while recording. The limits are usually dozens of standard deviations away, beyond any sample.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._graph.placeholders import cell_of
from .._graph.steps import Bounds
from .._internals import Op
from .operators import aten

ALL_FALSE = Bounds(torch.bool, 0, 0)

# Box-Muller on a uniform of 53 bits gives at most sqrt(2 * 53 * ln 2) = 8.6 deviations.
_MAX_DEVIATIONS = 9


def bounds_of_normal(dtype: torch.dtype, mean: float = 0.0, std: float = 1.0) -> Bounds | None:
    if not dtype.is_floating_point:
        return None
    limits, reach = torch.finfo(dtype), _MAX_DEVIATIONS * std
    reach += 8 * limits.eps * (abs(mean) + reach) + limits.tiny  # rounding
    return Bounds(dtype, mean - reach, mean + reach) if abs(mean) + reach < limits.max else None


def _known(value: Any) -> Bounds | None:
    cell = cell_of(value) if isinstance(value, Tensor) else None
    bounds = cell.step.bounds if cell and cell.step and not value.is_neg() else None
    return bounds if bounds and bounds.dtype == value.dtype else None


def is_all_false(op: Op, args: tuple[Any, ...]) -> bool:
    if op is aten.lt.Scalar or op is aten.gt.Scalar:
        bounds = _known(args[0])
        if bounds is None or isinstance(args[1], complex):
            return False
        return bool(args[1] < bounds.low if op is aten.lt.Scalar else args[1] > bounds.high)
    if op is aten.bitwise_or.Tensor or op is aten.any.default:
        return all(_known(arg) == ALL_FALSE for arg in args)
    return False
