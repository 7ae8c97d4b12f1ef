"""DeepSpeed's packed form: flat groups of codes, each followed by its fp32 multiplier."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fewbits.kernels import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E4M7,
    E5M2,
    PackedMatrix,
    Scheme,
    dequantize_blocks,
)

from .._tensor.quantize import pack_finite

SCALE_BYTES = 4
# The first format of each width is DeepSpeed's default.
_FORMATS = (E2M1, E3M2, E2M3, E4M3, E5M2, E4M7)


def group_scheme(q_bits: int, mantissa_bits: int | None, group_size: int) -> Scheme:
    formats = [f for f in _FORMATS if f.bits == q_bits and mantissa_bits in (None, f.mantissa_bits)]
    if not formats:
        choices = ", ".join(f"({fmt.bits}, {fmt.mantissa_bits})" for fmt in _FORMATS)
        raise ValueError(
            f"(q_bits, mantissa_bits) must be one of {choices}, not ({q_bits}, {mantissa_bits}). "
            "With mantissa_bits=None, q_bits alone chooses."
        )
    if type(group_size) is not int or group_size < 1 or group_size * q_bits % 8:
        raise ValueError(
            f"group_size must be a positive int whose {q_bits}-bit codes fill whole bytes, "
            f"not {group_size!r}."
        )
    return Scheme(formats[0], group_size)


@dataclass(frozen=True)
class Layout:
    """What the packed bytes mean. The last group is padded with zeros."""

    scheme: Scheme
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def group_size(self) -> int:
        return self.scheme.block[1] or 0

    @property
    def groups(self) -> int:
        return -(-math.prod(self.shape) // self.group_size)

    @property
    def code_bytes(self) -> int:
        return self.group_size * self.scheme.element.bits // 8

    def pack(self, x: Tensor, subject: str, **rounding: Any) -> Tensor:
        """uint8 [groups, code bytes + 4]."""
        flat = x.detach().reshape(-1)
        if padding := -len(flat) % self.group_size:
            flat = F.pad(flat, (0, padding))
        groups = flat.view(-1, self.group_size)
        packed = pack_finite(groups, self.scheme, "absmax", subject, **rounding)
        return torch.cat([packed.codes, packed.scales.view(torch.uint8)], dim=1)

    def as_groups(self, data: Tensor) -> Tensor:
        shape = self.groups, self.code_bytes + SCALE_BYTES
        if data.dtype != torch.uint8 or data.numel() != math.prod(shape):
            raise ValueError(
                f"A tensor of shape {self.shape} packs to {math.prod(shape)} uint8 bytes, but the "
                f"data is {data.numel()} of {data.dtype}."
            )
        return data.reshape(shape)

    def split(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Codes, and fp32 multipliers [groups, 1]."""
        scales = groups.new_empty((len(groups), 1), dtype=torch.float32)
        scales.view(torch.uint8).copy_(groups[:, self.code_bytes :])
        return groups[:, : self.code_bytes], scales

    def expand(self, groups: Tensor, dtype: torch.dtype) -> Tensor:
        """The flat values of these groups."""
        packed = PackedMatrix(self.scheme, self.group_size, *self.split(groups))
        return dequantize_blocks(packed, dtype=dtype).view(-1)

    def unpack(self, data: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        values = self.expand(self.as_groups(data), dtype or self.dtype)
        return values[: math.prod(self.shape)].view(self.shape)

    @property
    def block(self) -> int:
        """The longest run of a matrix's values that never crosses the end of a row or a group."""
        return math.gcd(self.shape[1], self.group_size)

    def block_scales(self, data: Tensor, previous: Tensor | None = None) -> Tensor:
        """One multiplier for each block. ``previous`` is returned if the data still holds it.

        Values are compared because a version counter misses writes by ``.data`` and collectives.
        """
        groups, repeats = self.as_groups(data), self.group_size // self.block
        rows, cols = self.shape[0], self.shape[1] // self.block
        if previous is not None and previous.shape == (rows, cols):
            remembered = previous.view(-1, 1).view(torch.uint8)[::repeats]
            if torch.equal(remembered, groups[:, self.code_bytes :]):
                return previous
        return self.spread(self.split(groups)[1])

    def spread(self, scales: Tensor) -> Tensor:
        """From one multiplier for each group to one for each block."""
        rows, cols = self.shape[0], self.shape[1] // self.block
        return scales.repeat_interleave(self.group_size // self.block)[: rows * cols].view(
            rows, cols
        )

    def as_matrix(self, data: Tensor, block_scales: Tensor | None = None) -> PackedMatrix:
        """The same codes by rows, as the fused matmul takes them. The codes are copied."""
        (rows, cols), element = self.shape, self.scheme.element
        row_bytes = cols * element.bits // 8
        codes = self.as_groups(data)[:, : self.code_bytes].reshape(-1)[: rows * row_bytes]
        scales = self.block_scales(data) if block_scales is None else block_scales
        return PackedMatrix(Scheme(element, self.block), cols, codes.view(rows, row_bytes), scales)
