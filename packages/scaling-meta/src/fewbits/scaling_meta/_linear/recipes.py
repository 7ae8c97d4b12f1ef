"""The recipes: each operand's format, the block of values that shares a scale, and the rounding."""

from __future__ import annotations

import itertools
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from fewbits.kernels import E2M1, E4M3, E5M2, E8M0, Scheme

WHOLE, EACH_ROW = (None, None), (1, None)
_FP4_FORMATS = "nvfp4", "mxfp4"
_FP4_PARTS = "square_weights", "stochastic_rounding", "hadamard"
_HADAMARD_WIDTH = 16


class Recipe(NamedTuple):
    """A scheme for each operand. In every matmul, blocks run along the reduction dimension."""

    input: Scheme
    weight: Scheme
    ograd: Scheme
    oldest_arch: int  # the lowest compute capability whose tensor cores it uses
    delayed: bool = False
    stochastic: bool = False
    hadamard: bool = False

    @property
    def is_fp4(self) -> bool:
        return self.input.element == E2M1

    @property
    def precision(self) -> str:
        return "FP4" if self.is_fp4 else "FP8"

    def saved_cols(self, tokens: int) -> int:
        """The length of a row of the input's transpose, which the Hadamard transform pads."""
        width = _HADAMARD_WIDTH if self.hadamard else 1
        return (tokens + width - 1) // width * width


@dataclass(frozen=True)
class FP4Recipe:
    """Transformer Engine's recipe for ``"nvfp4"`` or ``"mxfp4"``, with parts that can be left out.

    ``square_weights`` scales weights in square blocks, so that both passes see the same weight.
    ``stochastic_rounding`` rounds the output's gradient without bias. ``hadamard`` spreads outliers
    over 16 tokens in both operands of the weight's gradient. ``str()`` gives a name, such as
    ``"nvfp4-no-hadamard"``, that is accepted wherever the recipe is.
    """

    format: str = "nvfp4"
    _: KW_ONLY
    square_weights: bool = True
    stochastic_rounding: bool = True
    hadamard: bool = True

    def __post_init__(self) -> None:
        if self.format not in _FP4_FORMATS:
            raise ValueError(f"FP4Recipe: format must be 'nvfp4' or 'mxfp4', not {self.format!r}.")
        for part in _FP4_PARTS:
            if not isinstance(value := getattr(self, part), bool):
                raise TypeError(f"FP4Recipe: {part} must be True or False, not {value!r}.")

    def __str__(self) -> str:
        off = (f"-no-{part}" for part in _FP4_PARTS if not getattr(self, part))
        return self.format + "".join(off).replace("_", "-")


def _fp4_recipes() -> dict[str, Recipe]:
    recipes = {}
    for name, *parts in itertools.product(_FP4_FORMATS, *[(True, False)] * len(_FP4_PARTS)):
        given = FP4Recipe(str(name), **dict(zip(_FP4_PARTS, map(bool, parts), strict=True)))
        rows = Scheme.parse(given.format)
        square = Scheme(E2M1, (rows.block[1], rows.block[1]), rows.scale)
        weight = square if given.square_weights else rows
        recipes[str(given)] = Recipe(
            rows, weight, rows, 100, stochastic=given.stochastic_rounding, hadamard=given.hadamard
        )
    return recipes


_TENSOR, _ROWS, _MX = Scheme(E4M3, WHOLE), Scheme(E4M3, EACH_ROW), Scheme(E4M3, 32, E8M0)
RECIPES = {
    "delayed": Recipe(_TENSOR, _TENSOR, Scheme(E5M2, WHOLE), 89, delayed=True),
    "current": Recipe(_TENSOR, _TENSOR, Scheme(E5M2, WHOLE), 89),
    "rowwise": Recipe(_ROWS, _ROWS, _ROWS, 89),
    "block": Recipe(Scheme(E4M3, 128), Scheme(E4M3, (128, 128)), Scheme(E4M3, 128), 90),
    "mxfp8": Recipe(_MX, _MX, _MX, 100),
    **_fp4_recipes(),
}


def recipe_name(operation: str, recipe: object) -> str:
    """The recipe's key in ``RECIPES``."""
    if not isinstance(recipe, str | FP4Recipe) or str(recipe) not in RECIPES:
        known = ", ".join(name for name in RECIPES if "-no-" not in name)
        raise ValueError(
            f"{operation}: recipe must be one of {known}, or an FP4Recipe, not {recipe!r}."
        )
    return str(recipe)
