"""SlicesPair, with the text form in which nanotron's checkpoints store it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass
class SlicesPair:
    """``shard[local_slices]`` holds ``whole[global_slices]``. Stored files name this module.

    As text, "," parts a slice's three numbers, "|" the slices, "#" the two sides and ";" the pairs.
    """

    local_slices: tuple[slice, ...]
    global_slices: tuple[slice, ...]

    @staticmethod
    def slice_to_str(s: slice) -> str:
        return f"{s.start},{s.stop},{s.step}"

    @staticmethod
    def str_to_slice(s: str) -> slice:
        try:
            start, stop, step = (None if part == "None" else int(part) for part in s.split(","))
        except ValueError:
            raise ValueError(f"SlicesPair: a slice looks like '0,8,None', not {s!r:.80}.") from None
        return slice(start, stop, step)

    def __str__(self) -> str:
        sides = self.local_slices, self.global_slices
        return "#".join("|".join(map(self.slice_to_str, side)) for side in sides)

    @classmethod
    def from_str(cls, string: str) -> SlicesPair:
        if string.count("#") != 1:
            raise ValueError(f"SlicesPair: a pair has one '#', unlike {string!r:.80}.")
        sides = (side.split("|") if side else () for side in string.split("#"))
        return cls(*(tuple(map(cls.str_to_slice, side)) for side in sides))

    @classmethod
    def tuple_to_str(cls, pairs: Iterable[SlicesPair]) -> str:
        return ";".join(str(pair) for pair in pairs)

    @classmethod
    def tuple_from_str(cls, string: str) -> tuple[SlicesPair, ...]:
        return tuple(cls.from_str(pair) for pair in string.split(";")) if string else ()
