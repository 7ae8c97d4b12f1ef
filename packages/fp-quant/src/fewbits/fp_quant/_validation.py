"""The checks that every reader of stored data makes, and the form of their errors."""

from __future__ import annotations

import contextlib
import json
import math
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

MAX_DIMENSIONS = 64
# Far below the depth at which copying or printing the value would exhaust Python's stack.
MAX_JSON_DEPTH = 64


@contextlib.contextmanager
def prefix_errors(subject: str) -> Iterator[None]:
    """Raises each ValueError from the block again, as the sentence ``subject: message.``"""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {str(error).rstrip('.')}.") from None


def check_version(version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"it is damaged (no format version, but {reprlib.repr(version)})")
    if version > newest:
        raise ValueError(
            f"it has format version {version}, which is newer than this release's {newest}. "
            "Upgrade fewbits-fp-quant"
        )


def parse_object(text: str | bytes, subject: str) -> dict[str, Any]:
    """Given bytes, json detects UTF-8, UTF-16 and UTF-32, with or without a byte order mark."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{subject} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{subject} must hold a JSON object.")
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for each in children for child in each if isinstance(child, dict | list)]
    if level:
        raise ValueError(f"{subject} is nested more than {MAX_JSON_DEPTH} deep.")
    return value


def name_of(dtype: torch.dtype) -> str:
    """As manifests and config.json spell it."""
    return str(dtype).removeprefix("torch.")


def is_shape(sizes: object) -> TypeGuard[Sequence[int]]:
    """Whether torch can index a tensor of these sizes, even if one of them is 0."""
    return (
        isinstance(sizes, list | tuple)
        and len(sizes) <= MAX_DIMENSIONS
        and all(type(size) is int and size >= 0 for size in sizes)
        and math.prod(max(size, 1) for size in sizes) < 1 << 60
    )


def is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
