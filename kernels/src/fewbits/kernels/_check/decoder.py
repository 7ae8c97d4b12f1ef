"""A small random model with every decoder op, whose sizes are multiples of no vector."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._activations import Activations
from .._decoder import (
    Attention,
    Batch,
    Cache,
    Decoder,
    Embed,
    Experts,
    FeedForward,
    Logits,
    Norm,
    Op,
    Weight,
)
from .._formats import KERNEL_DTYPES
from .._ops.quantization import quantize_blocks
from .._scheme import Scheme
from .cases import Case, Check

VOCABULARY = 67


class RandomParts:
    """Weights and norms that keep values near one."""

    def __init__(
        self, dtype: torch.dtype, schemes: Sequence[str | None], activations: Activations | None
    ) -> None:
        self._dtype, self._schemes, self._activations = dtype, list(schemes), activations
        self._generator = torch.Generator().manual_seed(0)

    def values(self, *shape: int, scale: float = 1) -> Tensor:
        return (torch.randn(shape, generator=self._generator) * scale).to(self._dtype)

    def norm(self, width: int) -> Norm:
        return Norm(1 + self.values(width, scale=0.2), 1e-2)

    def weight(self, rows: int, cols: int, *, bias: bool = False, scale: float = 0) -> Weight:
        """Takes the schemes in turn. None leaves a weight unquantized."""
        self._schemes.append(scheme := self._schemes.pop(0))
        matrix = self.values(rows, cols, scale=scale or cols**-0.5)
        offsets = self.values(rows, scale=0.3) if bias else None
        if scheme is None:
            return Weight(matrix, offsets)
        return Weight(quantize_blocks(matrix, Scheme.parse(scheme))[0], offsets, self._activations)

    def attention(self, hidden: int, head_dim: int, heads: int, group: int, **rest: Any) -> Op:
        keys = heads * head_dim
        query, key, value = (self.weight(n, hidden, bias=True) for n in (group * keys, keys, keys))
        weights = query, key, value, self.weight(hidden, group * keys)
        return Attention(self.norm(hidden), *weights, head_dim, head_dim**-0.5, **rest)

    def experts(self, hidden: int, width: int, count: int, top_k: int, normalize: bool) -> Op:
        router = Weight(self.values(count, hidden, scale=hidden**-0.5))
        stacks = self.weight(2 * count * width, hidden), self.weight(count * hidden, width)
        return Experts(self.norm(hidden), router, *stacks, top_k, normalize)

    def model(self, hidden: int, width: int, head_dim: int, heads: int, group: int) -> list[Op]:
        """Real choices of experts come first, before any rounding could tip them."""
        norms = {"query_norm": self.norm(head_dim), "key_norm": self.norm(head_dim)}
        gate, up = (self.weight(width, hidden, bias=True) for _ in range(2))
        return [
            Embed(self.weight(VOCABULARY, hidden, scale=1)),
            self.experts(hidden, width, 7, 3, normalize=heads % 2 == 0),
            self.attention(hidden, head_dim, heads, group, window=21, **norms),
            FeedForward(self.norm(hidden), gate, up, self.weight(hidden, width, bias=True)),
            self.attention(hidden, head_dim, 1, heads),
            self.experts(hidden, width, 2, 2, normalize=False),
            Logits(self.norm(hidden), self.weight(VOCABULARY, hidden, bias=True)),
        ]


def empty_caches(decoder: Decoder, sequences: int, capacity: int) -> list[Cache]:
    """They hold NaN, so that reading an unwritten position shows."""
    dtype, head_dim, layers, _ = decoder.geometry
    shapes = [(sequences, heads, capacity, head_dim) for heads, _ in layers]
    buffers = [torch.full(shape, torch.nan, dtype=dtype) for shape in shapes]
    return [Cache(buffer, buffer.clone()) for buffer in buffers]


def run_in_pieces(
    ops: Sequence[Op], dtype: torch.dtype, sequences: int, pieces: Sequence[tuple[int, int]]
) -> Tensor:
    """The logits of calls with these lengths and ``keep``. Later sequences have more padding."""
    decoder, total = Decoder(ops, dtype), sum(length for length, _ in pieces)
    caches = decoder.bind(empty_caches(decoder, sequences, total))
    tokens = torch.randint(
        VOCABULARY, (sequences, total), generator=torch.Generator().manual_seed(1)
    )
    mask = torch.arange(total) >= 2 * torch.arange(sequences)[:, None]
    mask[1::2, 9:10] = False
    positions = mask.cumsum(1)
    frequencies = torch.logspace(0, -3, decoder.geometry.head_dim // 2)
    results, past = [], 0
    for length, keep in pieces:
        end = past + length
        inputs = tokens[:, past:end].contiguous(), positions[:, past:end].contiguous()
        padding = mask[:, :end].contiguous() if sequences > 1 else None
        results.append(decoder.run(Batch(*inputs, padding, past, keep, frequencies, 1.1), caches))
        past = end
    return torch.cat(results, 1).float()


def tolerance(dtype: torch.dtype, activations: Activations | None) -> float:
    """For logits near one. A sum in another order can tip a rounding, and all that follow it."""
    return 0.15 if activations else max(16 * torch.finfo(dtype).eps, 5e-5)


def _case(
    dtype: torch.dtype,
    activations: Activations | None,
    schemes: tuple[str | None, ...],
    sizes: tuple[int, ...],
    sequences: int,
) -> Case:
    ops = RandomParts(dtype, schemes, activations).model(*sizes)

    def call() -> Tensor:
        return run_in_pieces(ops, dtype, sequences, [(37, 2), (1, 1), (2, 2)])

    return Case(call, (), call(), lambda _: torch.tensor(tolerance(dtype, activations)))


DECODER = Check(
    _case,
    {"dtype": KERNEL_DTYPES, "activations": (None, "int8")},
    {
        "schemes": [("nvfp4",), ("nvfp4", None, "mxfp6", "fp8", "mxfp4")],
        "sizes": [(64, 96, 64, 2, 3), (43, 37, 10, 3, 1), (72, 40, 84, 1, 5)],
        "sequences": (1, 3),
    },
)
