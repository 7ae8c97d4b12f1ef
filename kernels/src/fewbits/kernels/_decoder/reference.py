"""The ops in plain PyTorch. This is the specification of csrc/decoder."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops.linear import packed_linear
from .._ops.quantization import dequantize_blocks
from .ops import Attention, Batch, Cache, Embed, Experts, FeedForward, Logits, Norm, Op, Weight


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else F.rms_norm(x, x.shape[-1:], norm.weight.float(), norm.epsilon)


def _linear(x: Tensor, weight: Weight, dtype: torch.dtype, part: int = 0, parts: int = 1) -> Tensor:
    """With one of several equal parts of the rows."""
    matrix, bias, activations, input_scale = weight
    start, stop = (weight.shape[0] // parts * index for index in (part, part + 1))
    bias = None if bias is None else bias[start:stop].float()
    if isinstance(matrix, Tensor):
        return F.linear(x, matrix.flatten(0, -2)[start:stop].float(), bias)
    if activations is None and dtype is torch.bfloat16:
        x = x.to(dtype).float()
    if input_scale is not None and input_scale.ndim:
        input_scale = input_scale[part * len(input_scale) // parts]
    rows = matrix.slice_rows(start, stop)
    return packed_linear(x, rows, bias, activations=activations, input_scale=input_scale)


def _embed(tokens: Tensor, op: Embed) -> Tensor:
    table = op.table.matrix
    if isinstance(table, Tensor):
        return F.embedding(tokens, table).float()
    return F.embedding(tokens, dequantize_blocks(table, dtype=torch.float32))


def _rotate(heads: Tensor, batch: Batch) -> Tensor:
    angles = batch.positions[:, None, :, None].float() * batch.frequencies
    cos, sin = angles.cos() * batch.amplitude, angles.sin() * batch.amplitude
    low, high = heads.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _attention(x: Tensor, op: Attention, batch: Batch, cache: Cache) -> Tensor:
    dtype = cache.keys.dtype
    queries, keys, values = (
        _linear(x, weight, dtype).unflatten(-1, (-1, op.head_dim)).transpose(1, 2)
        for weight in (op.query, op.key, op.value)
    )
    queries = _rotate(_normalize(queries, op.query_norm), batch)
    keys = _rotate(_normalize(keys, op.key_norm), batch)
    start, end = batch.past - cache.origin, batch.past + x.shape[1] - cache.origin
    cache.keys[:, :, start:end], cache.values[:, :, start:end] = keys, values
    group = queries.shape[1] // keys.shape[1]
    keys, values = (part[:, :, :end].float().repeat_interleave(group, 1) for part in cache[:2])

    distance = torch.arange(start, end, device=x.device)[:, None] - torch.arange(
        end, device=x.device
    )
    seen = (distance >= 0) & (distance < (op.window or end))
    if batch.mask is not None:
        seen = seen & batch.mask[:, None, None, cache.origin :]
    scores = (queries @ keys.mT * op.scale).masked_fill(~seen, -torch.inf)
    mixed = scores.softmax(-1).masked_fill(~seen, 0) @ values
    return _linear(mixed.transpose(1, 2).flatten(2), op.output, dtype)


def _experts(x: Tensor, op: Experts, dtype: torch.dtype) -> Tensor:
    count = op.router.shape[0]
    ranked = _linear(x, op.router, dtype).softmax(-1).sort(dim=-1, descending=True, stable=True)
    shares, chosen = (part[..., : op.top_k] for part in ranked)
    if op.normalize:
        shares = shares / shares.sum(-1, keepdim=True)
    out = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        is_chosen = chosen == expert
        rows = is_chosen.any(-1)
        gate, up = _linear(x[rows], op.gate_up, dtype, expert, count).chunk(2, -1)
        change = _linear(F.silu(gate) * up, op.down, dtype, expert, count)
        out[rows] += change * shares[is_chosen][:, None]
    return out


def run(ops: Sequence[Op], batch: Batch, caches: Sequence[Cache], logits: Tensor) -> None:
    """Appends to the caches and fills ``logits``."""
    unused, dtype = iter(caches), logits.dtype
    for op in ops:
        match op:
            case Embed():
                x = _embed(batch.tokens, op)
            case Attention():
                x = x + _attention(_normalize(x, op.norm), op, batch, next(unused))
            case FeedForward():
                y = _normalize(x, op.norm)
                gate, up = _linear(y, op.gate, dtype), _linear(y, op.up, dtype)
                x = x + _linear(F.silu(gate) * up, op.down, dtype)
            case Experts():
                x = x + _experts(_normalize(x, op.norm), op, dtype)
            case Logits():
                logits.copy_(_linear(_normalize(x[:, -batch.keep :], op.norm), op.head, dtype))
