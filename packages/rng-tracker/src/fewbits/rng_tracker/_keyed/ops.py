"""Dropout and fills whose values depend only on a key and each element's global position.

A position is a column, the index in the last dimension, and a row, the row-major index over all
the other dimensions of the whole tensor. This is a stored format.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fewbits.kernels import Key, keyed_dropout, keyed_normal_, keyed_uniform_
from fewbits.kernels._shared.protocol import is_dtensor

from .. import _internals
from .shards import Shard, like_dtensor, locate


def dropout(
    x: Tensor, p: float, key: Key, *, rows: Tensor | None = None, col_offset: int = 0
) -> Tensor:
    """Zeroes elements with probability ``p`` and scales the rest by 1 / (1 - p). Saves no mask.

    It always drops: there is no evaluation mode. The same key gives the same mask. ``rows`` holds
    each row's global id (int64, shaped like ``x.shape[:-1]``) and defaults to counting rows;
    ``col_offset`` is the global index of the first column. For a DTensor, both describe the whole
    tensor, and each rank finds its own part.
    """
    if not is_dtensor(x):
        return keyed_dropout(x, p, key, rows=rows, col_offset=col_offset)
    local, shard = locate("dropout", x)
    if rows is None:
        rows = shard.rows(local.device)
    elif not isinstance(rows, Tensor) or rows.shape != x.shape[:-1]:
        raise ValueError(
            f"dropout: rows must be a tensor with the DTensor's global shape {tuple(x.shape[:-1])},"
            f" not {tuple(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__}."
        )
    else:
        whole: Any = rows
        rows = shard.select(whole.full_tensor() if is_dtensor(rows) else whole)
    return like_dtensor(drop_shard(local, shard, p, key, rows, col_offset), x)


def drop_shard(
    local: Tensor, shard: Shard, p: float, key: Key, rows: Tensor, col_offset: int = 0
) -> Tensor:
    if not local.numel():
        return keyed_dropout(local, p, key)
    blocks = [
        keyed_dropout(block, p, key, rows=rows, col_offset=col_offset + first)
        for block, first in shard.column_blocks(local)
    ]
    if not shard.shape:
        return blocks[0].squeeze(0)
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, -1)


@torch.no_grad()
def _fill(
    operation: str,
    kernel: Callable[..., object],
    t: Tensor,
    arguments: tuple[Any, ...],
    global_shape: Sequence[int] | None,
    offset: Sequence[int] | None,
) -> Tensor:
    local, shard = locate(operation, t, global_shape, offset)
    if not local.numel():
        kernel(local, *arguments)  # Ranks that hold nothing refuse the same bad arguments.
        return t
    rows = None if local.shape == shard.shape else shard.rows(_internals.device_of(local))
    for block, first in shard.column_blocks(local):
        kernel(block, *arguments, rows=rows, col_offset=first)
    if local is not t and not t.is_inference():
        torch.autograd.graph.increment_version(t)
    return t


def uniform_(
    t: Tensor,
    key: Key,
    a: float = 0.0,
    b: float = 1.0,
    *,
    global_shape: Sequence[int] | None = None,
    offset: Sequence[int] | None = None,
) -> Tensor:
    """Fills ``t`` uniformly between ``a`` and ``b``, without recording a gradient.

    If ``t`` is a plain shard of a larger tensor, give that tensor's ``global_shape`` and the
    shard's ``offset``, its first index in each dimension. A DTensor supplies its own.
    """
    return _fill("uniform_", keyed_uniform_, t, (key, a, b), global_shape, offset)


def normal_(
    t: Tensor,
    key: Key,
    mean: float = 0.0,
    std: float = 1.0,
    *,
    global_shape: Sequence[int] | None = None,
    offset: Sequence[int] | None = None,
) -> Tensor:
    """Fills ``t`` from a normal distribution. Shards are placed as for ``uniform_``."""
    return _fill("normal_", keyed_normal_, t, (key, mean, std), global_shape, offset)


def trunc_normal_(
    t: Tensor,
    key: Key,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    *,
    global_shape: Sequence[int] | None = None,
    offset: Sequence[int] | None = None,
) -> Tensor:
    """Fills ``t`` from a normal distribution cut to [a, b]. Shards are placed as for ``uniform_``.

    As in torch.nn.init, the bounds are values, not multiples of ``std``.
    """
    return _fill("trunc_normal_", keyed_normal_, t, (key, mean, std, a, b), global_shape, offset)
