"""Checks of arguments that several public calls share."""

from __future__ import annotations

import operator
from typing import Any


def integer(operation: str, what: str, value: Any, *, least: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{operation}: {what} must be an integer, not {value!r}.")
    if least is not None and number < least:
        raise ValueError(f"{operation}: {what} must be at least {least}, not {number}.")
    return number


def refuse_options(operation: str, **options: object) -> None:
    """Megatron's scripts pass these switches even when they are off."""
    for name, value in options.items():
        if value:
            raise NotImplementedError(
                f"{operation}: Megatron's option {name}={value!r} is not supported. Turn it off."
            )
