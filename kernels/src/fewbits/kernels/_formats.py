"""Number formats, as data."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal, cast, get_args

import torch

Specials = Literal["none", "nan", "ieee"]

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class FloatFormat:
    """A small binary float with subnormals and the usual bias, 2^(exponent_bits - 1) - 1.

    ``specials`` says which codes are not numbers: ``"none"``; ``"nan"`` (the all-ones magnitude);
    or ``"ieee"`` (the top exponent holds infinity and NaN). Every value must exist in fp16.
    The exception is E8M0, which holds powers of two with no sign and no zero.
    """

    exponent_bits: int
    mantissa_bits: int
    specials: Specials = "none"

    def __post_init__(self) -> None:
        exponent, mantissa, specials = self.exponent_bits, self.mantissa_bits, self.specials
        if type(exponent) is not int or type(mantissa) is not int:
            raise TypeError(
                f"FloatFormat: bit counts must be ints, not {exponent!r}, {mantissa!r}."
            )
        if specials not in get_args(Specials):
            raise ValueError(
                f"FloatFormat: specials must be one of {get_args(Specials)}, not {specials!r}."
            )
        fits_fp16 = 2 <= exponent <= (5 if specials == "ieee" else 4) and 1 <= mantissa <= 10
        if not fits_fp16 and (exponent, mantissa, specials) != (8, 0, "nan"):
            raise ValueError(
                "FloatFormat: a format needs 2 to 4 exponent bits (or 5 with specials='ieee') and "
                f"1 to 10 mantissa bits, not {exponent} and {mantissa}."
            )

    @property
    def signed(self) -> bool:
        return self.mantissa_bits > 0

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def max(self) -> float:
        """The largest finite value."""
        fraction = self._max_code % (1 << self.mantissa_bits) / (1 << self.mantissa_bits)
        return (1 + fraction) * 2.0**self._max_exponent

    @property
    def min_normal(self) -> float:
        return 2.0 ** (self.signed - self.bias)

    @property
    def min_subnormal(self) -> float:
        """The smallest positive value."""
        return self.min_normal / (1 << self.mantissa_bits)

    @property
    def _magnitude_mask(self) -> int:
        """All bits but the sign. Where the format has a NaN, this is the one we write."""
        return (1 << (self.exponent_bits + self.mantissa_bits)) - 1

    @property
    def _max_code(self) -> int:
        reserved = {"none": 0, "nan": 1, "ieee": 1 << self.mantissa_bits}[self.specials]
        return self._magnitude_mask - reserved

    @property
    def _max_exponent(self) -> int:
        return (self._max_code >> self.mantissa_bits) - self.bias

    @property
    def _code_dtype(self) -> torch.dtype:
        return torch.uint8 if self.bits <= 8 else torch.uint16

    @property
    def _name(self) -> str:
        """Dynamo cannot fold ``str()`` of a user's class into a constant, but folds this."""
        suffix = "" if self.specials == "none" else f"-{self.specials}"
        return f"e{self.exponent_bits}m{self.mantissa_bits}{suffix}"

    def __str__(self) -> str:
        return self._name


def parse_format(text: str) -> FloatFormat:
    """The inverse of ``str(format)``."""
    match = re.fullmatch(r"e([0-9])m([0-9]{1,2})(?:-(nan|ieee))?", text)
    if match is None:
        raise ValueError(f"{text[:40]!r} is not a format such as 'e2m1' or 'e4m3-nan'.")
    return FloatFormat(int(match[1]), int(match[2]), cast(Specials, match[3] or "none"))


E2M1 = FloatFormat(2, 1)
E2M3 = FloatFormat(2, 3)
E3M2 = FloatFormat(3, 2)
E4M3 = FloatFormat(4, 3, "nan")
E5M2 = FloatFormat(5, 2, "ieee")
E4M7 = FloatFormat(4, 7)
E8M0 = FloatFormat(8, 0, "nan")
