"""What a back end is asked to do by a cast of FP8 training."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .._packed import PackedMatrix
from .._scheme import Scheme

# As in _include/cast.h.
TILE = 128
# Blocks that the cast measures itself, and blocks whose scale or amax it must be given.
MEASURED_BLOCKS = (1, 32), (1, TILE), (TILE, TILE)
EACH_ROW, WHOLE = (1, None), (None, None)


class Cast(NamedTuple):
    """``given`` is one scale, one amax, or the amax of each row and then of each column."""

    scheme: Scheme
    given: Tensor | None
    given_is_scale: bool
    straight: PackedMatrix | None
    transposed: PackedMatrix | None
