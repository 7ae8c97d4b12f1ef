"""Scaled dot-product attention with keyed dropout. torch's fused kernels take no mask for it."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from fewbits.kernels._shared.protocol import is_dtensor

from .. import _internals
from .._keyed.ops import drop_shard
from .._keyed.shards import like_dtensor
from .sites import Site

# With more attention weights than this, blocks of queries are recomputed in the backward pass, so
# that memory grows with the length and not with its square.
_WEIGHTS_AT_ONCE = 2**24


def _local_parts(query: Any, key: Any, value: Any, mask: Any) -> list[Any]:
    """Of DTensors that each rank can attend over alone."""
    from torch.distributed.tensor import Partial

    placements = query.placements
    whole = all(not how.is_shard() or how.dim % query.ndim < query.ndim - 2 for how in placements)
    alike = all(getattr(t, "placements", None) == placements for t in (key, value))
    if not (whole and alike and (mask is None or is_dtensor(mask))):
        raise ValueError(
            "Keyed attention needs a query, key and value that are sharded alike, by batch or by "
            f"head, and a mask that is a DTensor too. The query is placed as {placements}."
        )
    if mask is not None:
        # Ranks that use one mask for different heads each have a term of its gradient.
        pairs = zip(mask.placements, placements, strict=True)
        terms = [Partial() if own.is_replicate() and how.is_shard() else own for own, how in pairs]
        mask = mask.to_local(grad_placements=terms)
    return [query.to_local(), key.to_local(), value.to_local(), mask]


def keyed_attention(
    site: Site,
    heads: int | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """The weights get the mask that ``F.dropout`` would give them. They are computed in fp32."""
    step, call_key = site.begin_call(query, 0)
    mask, like, device = attn_mask, query, query.device
    if is_dtensor(query):
        query, key, value, mask = _local_parts(query, key, value, mask)
    if type(mask) not in (type(None), Tensor, nn.Parameter):
        raise TypeError(f"Keyed attention needs a plain mask, not a {type(mask).__name__}.")
    dtype = query.dtype
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    exact = torch.promote_types(dtype, torch.float32)
    query, key, value = (t.to(dtype) for t in (query, key, value))
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    shape = *batch, query.shape[-2], key.shape[-2]
    if not is_dtensor(like):
        like = query.new_empty(()).expand(shape)
    _, shard, rows = site.place(like, step, 0, heads)
    factor = query.shape[-1] ** -0.5 if scale is None else scale

    def attend(block: slice, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        with torch.autocast(device.type, enabled=False):
            scores = (query[..., block, :].to(exact) * factor) @ key.to(exact).mT
            # Masks are added, because filling would cost the backward pass a copy.
            if is_causal:
                scores += scores.new_full(scores.shape[-2:], -math.inf).triu_(block.start + 1)
            if mask is not None:
                mask = mask.expand(*mask.shape[:-2], *shape[-2:])[..., block, :]
                scores += torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
            # As in torch, a query that may see no key gives zeros.
            weights = _internals.safe_softmax(scores, -1)
            weights = drop_shard(weights, shard, p, call_key, rows[..., block])
            return (weights @ value.to(exact)).to(dtype)

    length, inputs = shape[-2], (query, key, value, mask)
    if math.prod(shape) <= _WEIGHTS_AT_ONCE:
        output = attend(slice(0, length), *inputs)
    else:
        size = max(_WEIGHTS_AT_ONCE * length // math.prod(shape), 1)
        recomputed = functools.partial(
            torch.utils.checkpoint.checkpoint, attend, use_reentrant=False, preserve_rng_state=False
        )
        blocks = [recomputed(slice(at, at + size), *inputs) for at in range(0, length, size)]
        output = torch.cat(blocks, -2)
    if is_dtensor(like):
        return like_dtensor(output, like, (*like.shape[:-1], value.shape[-1]))
    return output
