"""Ops, caches and calls as the structs of csrc/decoder/program.h."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor

from .._backends.structs import ACTIVATION_IDS, DTYPE_IDS, NO_SCHEME, describe_scheme
from .ops import Attention, Cache, Embed, Experts, FeedForward, Logits, Norm, Op, Weight

# The kernels compare positions in 32 bits.
MAX_POSITIONS = 2**31 - 1
STEP = struct.Struct("=3if15q")


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _floats(tensor: Tensor | None) -> bytes:
    return struct.pack(
        "=qi4x", address_of(tensor), 0 if tensor is None else DTYPE_IDS[tensor.dtype]
    )


def _norm(norm: Norm | None) -> bytes:
    weight, epsilon = norm or (None, 0.0)
    return _floats(weight) + struct.pack("=f4x", epsilon)


def _weight(weight: Weight) -> bytes:
    matrix = weight.matrix
    if isinstance(matrix, Tensor):
        packed = NO_SCHEME + struct.pack("=2q32x", *weight.shape) + _floats(matrix)
    else:
        runs = 0 if matrix.global_scale is None else matrix.global_scale.numel()
        fields = struct.pack("=6q", *weight.shape, *map(address_of, matrix[2:]), runs)
        packed = describe_scheme(matrix.scheme._spec) + fields + _floats(None)
    scale = weight.input_scale
    count = 0 if scale is None else scale.numel()
    rounding = struct.pack("=2iq", ACTIVATION_IDS[weight.activations], count, address_of(scale))
    return packed + _floats(weight.bias) + rounding


def _fields(op: Op) -> bytes:
    weights = b"".join(_weight(field) for field in op if isinstance(field, Weight))
    match op:
        case Embed():
            return weights
        case Attention():
            window = min(op.window or MAX_POSITIONS, MAX_POSITIONS)
            rest = (
                _norm(op.query_norm) + _norm(op.key_norm) + struct.pack("=qf4x", window, op.scale)
            )
        case Experts():
            rest = struct.pack("=2q", op.top_k, op.normalize)
        case FeedForward() | Logits():
            rest = b""
    return _norm(op.norm) + weights + rest


def _table(contents: bytes) -> Tensor:
    return torch.frombuffer(bytearray(contents), dtype=torch.int64)


def describe_ops(ops: Sequence[Op]) -> tuple[Tensor, Tensor]:
    """The array of ops, and the fields that it points to."""
    parts = list(map(_fields, ops))
    fields, entries = _table(b"".join(parts)), []
    address = fields.data_ptr()
    for op, part in zip(ops, parts, strict=True):
        entries.append(struct.pack("=2q", get_args(Op).index(type(op)), address))
        address += len(part)
    return _table(b"".join(entries)), fields


def describe_caches(caches: Sequence[Cache]) -> Tensor:
    entries = ((k.data_ptr(), v.data_ptr(), k.shape[2], origin) for k, v, origin in caches)
    return _table(b"".join(struct.pack("=4q", *entry) for entry in entries))
