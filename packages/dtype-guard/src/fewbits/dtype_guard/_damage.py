"""Checks one tensor's values for what a cast to bf16 or fp16 would do, or has done, to them."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

NARROW_DTYPES = (torch.bfloat16, torch.float16)

# Every large weight matrix has a few values next to zero, and losing them changes nothing.
_FLUSHED_SHARE_OF_A_PARAMETER = 0.01
_QUOTED_POSITION = 8191
_CHUNK = 1 << 20
_MAX_FREQUENCIES = 4096

Damage = tuple[str, torch.dtype, str]  # the problem, the dtype that causes it, the details


def range_damage(values: Tensor, *, is_parameter: bool) -> Iterator[Damage]:
    """Finite values that would become infinite, and non-zero ones that would become zero."""
    for dtype in NARROW_DTYPES:
        if values.dtype == dtype:
            continue
        overflowing = flushed = nonzero = 0
        for chunk in values.reshape(-1).split(_CHUNK):
            exact = chunk.float() if chunk.element_size() < 4 else chunk
            cast = exact.to(dtype)
            overflowing += int((cast.isinf() & exact.isfinite()).sum())
            present = int(exact.count_nonzero())
            flushed += present - int(cast.count_nonzero())
            nonzero += present
        if overflowing:
            yield "overflow", dtype, f"{overflowing} of {values.numel()} values become infinite"
        if flushed and (not is_parameter or flushed >= _FLUSHED_SHARE_OF_A_PARAMETER * nonzero):
            yield "underflow", dtype, f"{flushed} of {nonzero} non-zero values become zero"


def _falls_geometrically(series: Tensor) -> bool:
    if len(series) < 4 or not (series > 0).all():
        return False
    steps = series.log().diff()
    return bool(steps[0] < -1e-2 and torch.allclose(steps, steps[0], rtol=1e-3, atol=0))


def _was_rounded_to(series: Tensor, dtype: torch.dtype) -> bool:
    # Whole numbers and powers of two are exact in 16 bits without having been rounded.
    always_exact = (series == series.round()) | (series.frexp().mantissa.abs() == 0.5)
    return not always_exact.all() and torch.equal(series.to(dtype).double(), series)


def is_frequency_name(attribute: str) -> bool:
    return "freq" in attribute.lower()


def rotary_damage(attribute: str, values: Tensor, *, is_guarded: bool) -> Iterator[Damage]:
    """Frequencies that have been through a 16-bit dtype, and unguarded ones that one would round.

    Frequencies are multiplied by positions, which turns a rounding error into a wrong angle.
    """
    if not 2 <= values.numel() <= _MAX_FREQUENCIES or values.squeeze().ndim != 1:
        return
    series = values.flatten().cpu().double()
    is_named = is_frequency_name(attribute)
    if not series.isfinite().all() or not (is_named or _falls_geometrically(series)):
        return
    for dtype in NARROW_DTYPES:
        if is_named and _was_rounded_to(series, dtype):
            yield "rounded", dtype, "these frequencies are already rounded; compute them again"
            break
    for dtype in () if is_guarded else NARROW_DTYPES:
        if error := float((series.to(dtype).double() - series).abs().max()):
            angle = error * _QUOTED_POSITION
            yield "rotary", dtype, f"up to {angle:.3g} rad off at position {_QUOTED_POSITION}"
