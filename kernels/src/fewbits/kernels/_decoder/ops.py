"""The ops of a decoder, and the input of one call, as data.

A list starts with ``Embed`` and ends with ``Logits``. Each op between them normalizes the residual
stream and adds its result to it. Everything is in fp32 but the caches and the logits, which have
the model's dtype. If that is bf16, so has the input of a packed weight without ``activations``,
because those kernels are the fastest.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .._activations import Activations
from .._packed import PackedMatrix


class Weight(NamedTuple):
    """A linear layer. Only a packed one can round its inputs."""

    matrix: Tensor | PackedMatrix
    bias: Tensor | None = None
    activations: Activations | None = None
    input_scale: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """All dimensions but the last count as rows."""
        matrix = self.matrix
        if isinstance(matrix, Tensor):
            return matrix.shape[:-1].numel(), matrix.shape[-1]
        return matrix.rows, matrix.cols


class Norm(NamedTuple):
    """Root-mean-square normalization."""

    weight: Tensor
    epsilon: float


class Embed(NamedTuple):
    table: Weight


class Attention(NamedTuple):
    """Causal attention with grouped queries, and a rotary embedding that pairs a head's halves.

    A token sees at most ``window`` positions, its own included. One that sees none gives zeros.
    """

    norm: Norm
    query: Weight
    key: Weight
    value: Weight
    output: Weight
    head_dim: int
    scale: float
    window: int | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None


class FeedForward(NamedTuple):
    """``down(silu(gate(x)) * up(x))``."""

    norm: Norm
    gate: Weight
    up: Weight
    down: Weight


class Experts(NamedTuple):
    """The ``top_k`` likeliest of several feed-forward networks, weighted by their probabilities.

    The weights are stacked by rows, and an expert's gate comes before its up. Of equally likely
    experts the first is chosen. With ``normalize``, the chosen probabilities add up to one.
    """

    norm: Norm
    router: Weight
    gate_up: Weight
    down: Weight
    top_k: int
    normalize: bool


class Logits(NamedTuple):
    norm: Norm
    head: Weight


Op = Embed | Attention | FeedForward | Experts | Logits


class Cache(NamedTuple):
    """Room for one ``Attention``, as [sequences, heads, capacity, head_dim].

    Position ``p`` is at index ``p - origin``.
    """

    keys: Tensor
    values: Tensor
    origin: int = 0


class Batch(NamedTuple):
    """``tokens`` is [sequences, length], and follows ``past`` positions that are in the caches.

    A token's rotary angles are its entry in ``positions`` times ``frequencies``, and their sines
    and cosines are multiplied by ``amplitude``. ``mask`` is [sequences, past + length], and False
    for padding. The last ``keep`` tokens of each sequence get logits.
    """

    tokens: Tensor
    positions: Tensor
    mask: Tensor | None
    past: int
    keep: int
    frequencies: Tensor
    amplitude: float = 1.0
