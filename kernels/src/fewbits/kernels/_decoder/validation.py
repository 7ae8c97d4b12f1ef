"""Checks that a list of ops fits together, since the native code checks no size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._activations import input_rounding
from .._backends.cpu import has_memory
from .._formats import KERNEL_DTYPES
from .._packed import PackedMatrix
from .ops import Attention, Batch, Embed, Experts, FeedForward, Logits, Norm, Op, Weight


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for part in value:
            yield from tensors_in(part)


def require(condition: object, requirement: str) -> None:
    if not condition:
        raise ValueError(f"decoder: {requirement}.")


def require_readable(tensor: Tensor, device: torch.device) -> None:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_neg()
    require(
        is_plain and tensor.device == device and has_memory(tensor),
        f"each tensor must be an ordinary contiguous one on {device}, and not empty or freed",
    )


def _require_floats(tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape or tensor.dtype not in KERNEL_DTYPES:
        raise ValueError(
            f"decoder: a tensor must be fp32, bf16 or fp16 of shape {shape}, not {tensor.dtype} of "
            f"shape {tuple(tensor.shape)}."
        )


def _rows_of(weight: Weight, cols: int, rows: int | None = None, experts: int | None = None) -> int:
    device = next(tensors_in(weight)).device
    input_rounding("decoder", weight.activations, weight.input_scale, device, experts)
    rows = weight.shape[0] if rows is None else rows
    if isinstance(weight.matrix, PackedMatrix):
        weight.matrix.validate()
    else:
        _require_floats(weight.matrix, *weight.matrix.shape)
        require(weight.activations is None, "only a packed weight can round its inputs")
    require(weight.shape == (rows, cols), f"a weight must be {rows, cols}, not {weight.shape}")
    if weight.bias is not None:
        _require_floats(weight.bias, rows)
    return rows


def _check_norm(norm: Norm | None, width: int) -> None:
    if norm is not None:
        _require_floats(norm.weight, width)


def _check_attention(op: Attention, hidden: int) -> None:
    queries, keys = _rows_of(op.query, hidden), _rows_of(op.key, hidden)
    _rows_of(op.value, hidden, keys)
    _rows_of(op.output, queries, hidden)
    require(op.head_dim > 0 and op.head_dim % 2 == 0, "head_dim must be positive and even")
    require(keys % op.head_dim == queries % keys == 0, "queries must form whole groups of heads")
    require(op.window is None or op.window > 0, "a window must be positive")
    _check_norm(op.query_norm, op.head_dim)
    _check_norm(op.key_norm, op.head_dim)


def _check_experts(op: Experts, hidden: int) -> None:
    count, width = _rows_of(op.router, hidden), op.down.shape[-1]
    _rows_of(op.gate_up, hidden, 2 * count * width, count)
    _rows_of(op.down, width, count * hidden, count)
    require(0 < op.top_k <= count, f"top_k must be from 1 to {count}, not {op.top_k}")


def validate(ops: tuple[Op, ...]) -> tuple[list[Attention], int, torch.device]:
    """Returns the ops that need a cache, the number of logits, and where the tensors are."""
    first, last = ops[0], ops[-1]
    if not (isinstance(first, Embed) and isinstance(last, Logits)):
        raise ValueError("decoder: the ops must start with Embed and end with Logits.")
    device = next(tensors_in(ops)).device
    require(device.type in ("cpu", "cuda"), f"it cannot run on {device}")
    for tensor in tensors_in(ops):
        require_readable(tensor, device)
    hidden = first.table.shape[-1]
    _rows_of(first.table, hidden)
    _rows_of(last.head, hidden)
    _check_norm(last.norm, hidden)
    for op in ops[1:-1]:
        match op:
            case Attention():
                _check_attention(op, hidden)
            case FeedForward():
                width = _rows_of(op.gate, hidden)
                _rows_of(op.up, hidden, width)
                _rows_of(op.down, width, hidden)
            case Experts():
                _check_experts(op, hidden)
            case _:
                raise ValueError(f"decoder: {type(op).__name__} cannot stand between other ops.")
        _check_norm(op.norm, hidden)
    attentions = [op for op in ops if isinstance(op, Attention)]
    require(len({op.head_dim for op in attentions}) == 1, "the ops must have just one head_dim")
    return attentions, last.head.shape[0], device


def check_batch(batch: Batch, head_dim: int, device: torch.device) -> None:
    def is_array(tensor: Tensor, dtype: torch.dtype, *shapes: tuple[int, ...]) -> bool:
        is_suitable = tensor.dtype is dtype and tensor.shape in shapes and tensor.device == device
        return is_suitable and has_memory(tensor)

    tokens, positions, mask, past, keep, frequencies, _ = batch
    shape = sequences, length = tokens.shape
    require(
        is_array(tokens, torch.int64, shape)
        and is_array(positions, torch.int64, shape, (1, length))
        and (mask is None or is_array(mask, torch.bool, (sequences, past + length)))
        and is_array(frequencies, torch.float32, (head_dim // 2,))
        and 0 < keep <= length,
        "the batch's tensors must be contiguous, beside the weights, and as Batch describes them",
    )
