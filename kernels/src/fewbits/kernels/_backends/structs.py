"""Formats, schemes and draws as the structs that the kernels read."""

from __future__ import annotations

import functools
import struct
from typing import get_args

from .._activations import Activations
from .._formats import E8M0, KERNEL_DTYPES, FloatFormat
from .._scheme import parse_scheme
from .draw import Draw

MAX_CANDIDATES = 8
ACTIVATION_IDS = {name: index for index, name in enumerate((None, *get_args(Activations)))}
DTYPE_IDS = {dtype: index for index, dtype in enumerate(KERNEL_DTYPES)}


def _format_struct(fmt: FloatFormat) -> bytes:
    widths = fmt.bits, fmt.exponent_bits, fmt.mantissa_bits, fmt.bias
    codes = fmt._max_code, fmt._magnitude_mask, fmt.specials == "ieee"
    return struct.pack("=7If", *widths, *codes, fmt.max)


def _scheme_struct(
    sides: tuple[int, int], element: FloatFormat, scale: object, steps: tuple[int, ...]
) -> bytes:
    kind = 0 if scale == E8M0 else 1 if isinstance(scale, FloatFormat) else 2
    return (
        struct.pack("=2q", *sides)
        + _format_struct(element)
        + _format_struct(scale if isinstance(scale, FloatFormat) else E8M0)
        + struct.pack(
            f"=2I{MAX_CANDIDATES}i", kind, len(steps), *steps, *[0] * (MAX_CANDIDATES - len(steps))
        )
    )


@functools.lru_cache(maxsize=256)
def describe_format(fmt: FloatFormat) -> bytes:
    return _scheme_struct((1, 1), fmt, E8M0, ())


@functools.lru_cache(maxsize=256)
def describe_scheme(spec: str, search: bool = False) -> bytes:
    scheme = parse_scheme(spec)
    steps = scheme._search_steps if search else ()
    return _scheme_struct(scheme._sides, scheme.element, scheme.scale, steps)


NO_SCHEME = describe_format(E8M0)


def describe_draw(draw: Draw | None) -> bytes:
    """The struct of csrc/runtime/api.h, which follows the scheme's where a call has one."""
    if draw is None:
        return b""
    return draw.constants.pack() + struct.pack("=qI4x", draw.col_offset, draw.purpose)
