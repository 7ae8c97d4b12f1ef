"""Computes a power-of-two scale from an amax, the largest absolute value in a tensor."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .dtypes import Dtypes, largest_value, require_qtype

# Within it, both a scale and its inverse are normal fp32 numbers.
_LARGEST_EXPONENT = 126


def require_margin(operation: str, margin: int) -> None:
    if type(margin) is not int or abs(margin) > _LARGEST_EXPONENT:
        raise ValueError(f"{operation}: margin must be an int from -126 to 126, not {margin!r}.")


def target_of(qtype: Dtypes, margin: int) -> tuple[float, int]:
    """The largest value that a scaled amax may have, as a mantissa and an exponent."""
    mantissa, exponent = math.frexp(largest_value(qtype))
    return mantissa, exponent - margin


def is_usable(amax: Tensor) -> Tensor:
    return (amax > 0) & (amax < math.inf)


def power_of_two_scale(amax: Tensor, mantissa: Tensor | float, exponent: Tensor | int) -> Tensor:
    """Uses ``frexp``, because a rounded logarithm would be off by one near a power of two."""
    own_mantissa, own_exponent = torch.frexp(amax)
    power = exponent - own_exponent - (own_mantissa > mantissa).int()
    return ((power.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT) + 127) << 23).view(torch.float32)


def compute_scale(
    amax: Tensor | float, previous: Tensor | float, qtype: Dtypes, *, margin: int = 0
) -> Tensor:
    """2^(floor(log2(max / amax)) - margin) in fp32, within 2^-126 and 2^126. It multiplies values.

    Where ``amax`` is zero, negative, NaN or infinite, the result is ``previous``.
    """
    require_qtype("compute_scale", qtype)
    require_margin("compute_scale", margin)
    amax = torch.as_tensor(amax, dtype=torch.float32).detach()
    previous = torch.as_tensor(previous, dtype=torch.float32, device=amax.device)
    return torch.where(
        is_usable(amax), power_of_two_scale(amax, *target_of(qtype, margin)), previous
    )
