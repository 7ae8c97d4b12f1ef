"""Random numbers that depend only on a key and on an element's row id and column.

``rows`` holds each row's id: int64, shaped like ``x.shape[:-1]``, and by default counting from 0.
``col_offset`` is the first column's number. So a piece of a tensor gets that piece of the values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._key import Key, key_tensor
from . import random


def philox4x32(counter: Tensor, key: Key | Sequence[int]) -> Tensor:
    """Philox4x32 with 10 rounds, from int64 [..., 4] to the same. Each word is taken mod 2^32."""
    words: Tensor = random.philox(counter, key_tensor("philox4x32", key))
    return words


def keyed_dropout(
    x: Tensor, p: float, key: Key, *, rows: Tensor | None = None, col_offset: int = 0
) -> Tensor:
    """Multiplies each element by 0 with probability p, and otherwise by 1 / (1 - p).

    NaN and infinity therefore stay non-finite. The backward pass makes the mask again.
    """
    return random.dropout(x, p, key_tensor("dropout", key), rows, col_offset)


def _writable(operation: str, t: Tensor) -> Tensor:
    if t.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{operation}: the tensor requires a gradient. Use torch.no_grad().")
    return t


def keyed_uniform_(
    t: Tensor,
    key: Key,
    low: float = 0.0,
    high: float = 1.0,
    *,
    rows: Tensor | None = None,
    col_offset: int = 0,
) -> Tensor:
    """Fills t from [low, high). Values are made in fp32 and rounded to stay in the interval."""
    place = key_tensor("uniform_", key), rows, col_offset
    random.uniform_(_writable("uniform_", t), low, high, *place)
    return t


def keyed_normal_(
    t: Tensor,
    key: Key,
    mean: float = 0.0,
    std: float = 1.0,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    rows: Tensor | None = None,
    col_offset: int = 0,
) -> Tensor:
    """Fills t from a normal distribution that is cut to [low, high], by inverting it.

    Without bounds, values reach 6.2 standard deviations.
    """
    place = key_tensor("normal_", key), rows, col_offset
    random.normal_(_writable("normal_", t), mean, std, low, high, *place)
    return t
