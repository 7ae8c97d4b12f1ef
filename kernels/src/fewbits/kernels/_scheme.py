"""How a matrix is cut into blocks and what is stored for each."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ._formats import E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, FloatFormat, parse_format

ELEMENT_BITS = (4, 6, 8, 12)
# Stands for a block side of None: longer than any axis, with room left for int64 arithmetic.
WHOLE_AXIS = 1 << 61


@dataclass(frozen=True)
class Scheme:
    """An element format, a block shape and a scale format.

    ``block`` is (rows, columns), where None spans the whole axis; a single number ``n`` means
    (1, n). A ragged edge gets blocks of its own. Block scales multiply. ``scale`` is ``E8M0``,
    ``torch.float32``, or ``E4M3`` or ``E5M2``, which add one fp32 global scale that divides.
    """

    element: FloatFormat
    block: tuple[int | None, int | None]
    scale: FloatFormat | torch.dtype
    if TYPE_CHECKING:  # not fields, but derived once because every call reads them
        has_global_scale: bool
        _spec: str
        _sides: tuple[int, int]
        _bits: int

    def __init__(
        self,
        element: FloatFormat,
        block: int | tuple[int | None, int | None],
        scale: FloatFormat | torch.dtype = torch.float32,
    ) -> None:
        if not (isinstance(element, FloatFormat) and element.signed) or (
            element.bits not in ELEMENT_BITS
        ):
            raise ValueError(
                f"Scheme: element must be a signed format of 4, 6, 8 or 12 bits, not {element}."
            )
        sides = tuple(block) if isinstance(block, tuple | list) else (1, block)
        if len(sides) != 2 or not all(
            side is None or (type(side) is int and 0 < side < WHOLE_AXIS) for side in sides
        ):
            raise ValueError(
                f"Scheme: block must be (rows, columns) of positive ints or None, not {block!r}."
            )
        if scale not in (E8M0, E4M3, E5M2, torch.float32):
            raise ValueError(
                f"Scheme: scale must be E8M0, E4M3, E5M2 or torch.float32, not {scale}."
            )
        shape = "x".join("all" if side is None else str(side) for side in sides)
        spec = (
            f"{element._name}:{shape}:{scale._name if isinstance(scale, FloatFormat) else 'fp32'}"
        )
        fields = {
            "element": element,
            "block": sides,
            "scale": scale,
            "has_global_scale": scale in (E4M3, E5M2),
            "_spec": spec,
            "_sides": tuple(side or WHOLE_AXIS for side in sides),
            "_bits": element.bits,
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    @staticmethod
    def parse(text: str) -> Scheme:
        """The scheme with this name, such as ``"nvfp4"``; the inverse of ``str(scheme)``."""
        if not isinstance(text, str):
            raise TypeError(f"Expected a Scheme or the name of one, not {text!r}.")
        return parse_scheme(text)

    @property
    def scale_dtype(self) -> torch.dtype:
        """fp32 scales are stored as they are, and the others as their codes."""
        return torch.float32 if self.scale is torch.float32 else torch.uint8

    def codes_shape(self, rows: int, cols: int) -> tuple[int, int]:
        return rows, (cols * self._bits + 7) // 8

    def scales_shape(self, rows: int, cols: int) -> tuple[int, int]:
        height, width = self._sides
        return (rows + height - 1) // height, (cols + width - 1) // width

    @property
    def _search_steps(self) -> tuple[int, ...]:
        """What the search adds to a scale's code, in order of preference."""
        if self.scale == E8M0:
            return (1,)
        # Wider searches find less squared error but cost perplexity; see docs/formats.md.
        step = 1 << 19 if self.scale is torch.float32 else 1
        return -step, step, -2 * step, 2 * step

    def __str__(self) -> str:
        return _NAMES.get(self._spec, self._spec)

    def __reduce__(self) -> tuple[object, ...]:
        return Scheme, (self.element, self.block, self.scale)


_NAMED = {
    "nvfp4": Scheme(E2M1, 16, E4M3),
    "mxfp4": Scheme(E2M1, 32, E8M0),
    "mxfp6": Scheme(E2M3, 32, E8M0),
    "mxfp6-e3m2": Scheme(E3M2, 32, E8M0),
    "mxfp8": Scheme(E4M3, 32, E8M0),
    "fp8": Scheme(E4M3, (1, None)),
    "fp8-tensor": Scheme(E4M3, (None, None)),
    "fp8-block": Scheme(E4M3, (128, 128)),
}
_NAMES = {scheme._spec: name for name, scheme in _NAMED.items()}


@functools.lru_cache(maxsize=256)
def parse_scheme(text: str) -> Scheme:
    if text in _NAMED:
        return _NAMED[text]
    match = re.fullmatch(r"([^:]+):(all|[0-9]{1,19})x(all|[0-9]{1,19}):([^:]+)", text)
    if match is None:
        raise ValueError(
            f"Unknown scheme {text[:80]!r}. Choose one of {', '.join(_NAMED)}, or build a Scheme."
        )
    rows, cols = (None if side == "all" else int(side) for side in match.group(2, 3))
    scale = torch.float32 if match[4] == "fp32" else parse_format(match[4])
    return Scheme(parse_format(match[1]), (rows, cols), scale)
