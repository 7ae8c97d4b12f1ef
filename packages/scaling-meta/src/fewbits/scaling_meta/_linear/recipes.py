"""The scaling recipes: each operand's FP8 format, and the block of values that shares a scale."""

from __future__ import annotations

from typing import NamedTuple

from fewbits.kernels import E4M3, E5M2, E8M0, Scheme

WHOLE, EACH_ROW = (None, None), (1, None)


class Recipe(NamedTuple):
    """A scheme for each operand. In every matmul, blocks run along the reduction dimension."""

    input: Scheme
    weight: Scheme
    ograd: Scheme
    oldest_arch: int  # the lowest compute capability on which torch has FP8 matmuls for it
    delayed: bool = False


_TENSOR, _ROWS, _MX = Scheme(E4M3, WHOLE), Scheme(E4M3, EACH_ROW), Scheme(E4M3, 32, E8M0)
RECIPES = {
    "delayed": Recipe(_TENSOR, _TENSOR, Scheme(E5M2, WHOLE), 89, delayed=True),
    "current": Recipe(_TENSOR, _TENSOR, Scheme(E5M2, WHOLE), 89),
    "rowwise": Recipe(_ROWS, _ROWS, _ROWS, 89),
    "block": Recipe(Scheme(E4M3, 128), Scheme(E4M3, (128, 128)), Scheme(E4M3, 128), 90),
    "mxfp8": Recipe(_MX, _MX, _MX, 100),
}
