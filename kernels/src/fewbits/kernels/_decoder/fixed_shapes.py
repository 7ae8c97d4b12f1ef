"""One token of each sequence through the ops, with no shape or branch that depends on the position.

Attention reads the whole cache under a mask, so a CUDA graph of these calls serves every token.
Unlike on a CPU, intermediate results have the model's dtype, as in transformers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops.grouped import grouped_linear
from .._ops.linear import packed_linear
from .._ops.quantization import dequantize_blocks
from .._packed import PackedMatrix
from .._scheme import Scheme
from .ops import Attention, Cache, Embed, Experts, FeedForward, Logits, Norm, Op, Weight


class Token(NamedTuple):
    """A ``Batch`` of length 1, with every number in a tensor. ``mask`` spans all the caches."""

    tokens: Tensor
    positions: Tensor
    mask: Tensor
    past: Tensor
    frequencies: Tensor
    amplitude: Tensor


def obstacle(ops: Sequence[Op]) -> str | None:
    """Why the ops would have to wait for the GPU, or copy whole experts."""
    for op in ops:
        if isinstance(op, Experts):
            if any(isinstance(stack.matrix, Tensor) for stack in (op.gate_up, op.down)):
                return "the experts are not quantized"
        elif isinstance(op, Embed) and isinstance(op.table.matrix, PackedMatrix):
            scale = op.table.matrix.global_scale
            if scale is not None and scale.ndim:
                return "the embedding has several global scales"
    return None


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else F.rms_norm(x, x.shape[-1:], norm.weight, norm.epsilon)


def _linear(x: Tensor, weight: Weight) -> Tensor:
    matrix, bias, activations, input_scale = weight
    if isinstance(matrix, Tensor):
        return F.linear(x, matrix, bias)
    return packed_linear(x, matrix, bias, activations=activations, input_scale=input_scale)


def _embed(tokens: Tensor, op: Embed, dtype: torch.dtype) -> Tensor:
    if isinstance(table := op.table.matrix, Tensor):
        return F.embedding(tokens, table)
    scheme, cols, codes, scales, global_scale = table
    parts = codes.index_select(0, tokens), scales.index_select(0, tokens // scheme._sides[0])
    by_rows = Scheme(scheme.element, (1, scheme.block[1]), scheme.scale)
    return dequantize_blocks(PackedMatrix(by_rows, cols, *parts, global_scale), dtype=dtype)


def _rotation(token: Token, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What a head is multiplied by, and what it is with its halves exchanged."""
    angles = token.positions[:, None, None] * token.frequencies
    cos, sin = ((part * token.amplitude).to(dtype) for part in (angles.cos(), angles.sin()))
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _view_of(token: Token, cache: Cache, window: int | None) -> tuple[Tensor, Tensor]:
    """The token's place in the cache, and what is added to the score of each place."""
    sequences, _, capacity, _ = cache.keys.shape
    place = token.past - cache.origin
    distance = place - torch.arange(capacity, device=place.device)
    seen = (distance >= 0) & (distance < (window or capacity))
    seen = seen & token.mask[:, cache.origin : cache.origin + capacity]
    # With rows that are not aligned, torch would copy the mask in every layer.
    scores = cache.keys.new_zeros(sequences, capacity + -capacity % 16)[:, :capacity]
    return place, scores.masked_fill_(~seen, -torch.inf)[:, None, None]


def _attention(
    x: Tensor,
    op: Attention,
    cache: Cache,
    rotation: tuple[Tensor, Tensor],
    view: tuple[Tensor, Tensor],
) -> Tensor:
    (cos, sin), (place, mask) = rotation, view
    queries, keys, values = (
        _linear(x, weight).unflatten(-1, (-1, op.head_dim))
        for weight in (op.query, op.key, op.value)
    )
    both = torch.cat([_normalize(queries, op.query_norm), _normalize(keys, op.key_norm)], 1)
    both = torch.addcmul(both * cos, both.roll(op.head_dim // 2, -1), sin)
    queries, keys = both.split_with_sizes([queries.shape[1], keys.shape[1]], 1)
    cache.keys.index_copy_(2, place, keys[:, :, None])
    cache.values.index_copy_(2, place, values[:, :, None])
    # The queries that share a head of keys stand in for a sequence, so no key is repeated.
    groups = queries.unflatten(1, (keys.shape[1], -1))
    mixed = F.scaled_dot_product_attention(groups, cache.keys, cache.values, mask, scale=op.scale)
    return _linear(mixed.flatten(1), op.output)


def _experts(x: Tensor, op: Experts) -> Tensor:
    odds = _linear(x, op.router).softmax(-1, dtype=torch.float32)
    shares, chosen = (part[:, : op.top_k] for part in odds.sort(descending=True, stable=True))
    if op.normalize:
        shares = shares / shares.sum(-1, keepdim=True)
    count, chosen = op.router.shape[0], chosen.contiguous()

    def project(x: Tensor, weight: Weight) -> Tensor:
        stack, bias, activations, scale = weight
        assert isinstance(stack, PackedMatrix)
        bias = None if bias is None else bias.view(count, -1)
        return grouped_linear(
            x, stack, chosen, bias, num_experts=count, activations=activations, input_scale=scale
        )

    gate, up = project(x, op.gate_up).chunk(2, -1)
    return (project(F.silu(gate) * up, op.down) * shares[..., None]).sum(1).to(x.dtype)


def run(ops: Sequence[Op], token: Token, caches: Sequence[Cache]) -> Tensor:
    """Writes the token's place in the caches, and returns logits of shape [sequences, 1, words]."""
    unused, dtype = iter(caches), caches[0].keys.dtype
    rotation, views = _rotation(token, dtype), {}
    for op in ops:
        match op:
            case Embed():
                x = _embed(token.tokens, op, dtype)
            case Attention():
                cache = next(unused)
                if (kind := (cache.origin, cache.keys.shape[2], op.window)) not in views:
                    views[kind] = _view_of(token, cache, op.window)
                x = x + _attention(_normalize(x, op.norm), op, cache, rotation, views[kind])
            case FeedForward():
                y = _normalize(x, op.norm)
                x = x + _linear(F.silu(_linear(y, op.gate)) * _linear(y, op.up), op.down)
            case Experts():
                x = x + _experts(_normalize(x, op.norm), op)
            case Logits():
                x = _linear(_normalize(x, op.norm), op.head)
    return x[:, None]
