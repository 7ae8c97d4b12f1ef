"""One token through a Llama-like layer on a GPU, as two CUDA graphs of transformers' own calls.

Attention runs between them as usual. The order of its sums depends on the number of keys, which a
graph would have to fix, so no graph that included it could give transformers' bits.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fewbits.kernels._decoder import capture

from .step import Angles, Form


class GraphInputs:
    """Where the graphs of one form's layers read, in one thread."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.x, self.mixed, self.cos, self.sin = (
            torch.zeros(1, 1, width, dtype=form.dtype, device=form.device)
            for width in (form.hidden, form.queries, form.head_dim, form.head_dim)
        )
        self.angles: Angles | None = None

    def accept(self, x: Tensor, angles: Angles) -> bool:
        """Whether the input and the rotary angles fit the buffers. If so, it keeps the angles."""
        if angles is not self.angles:
            if not all(_is_like(table, self.cos) for table in angles):
                return False
            self.cos.copy_(angles[0])
            self.sin.copy_(angles[1])
            self.angles = angles
        return _is_like(x, self.x)


def _is_like(x: Any, buffer: Tensor) -> bool:
    return type(x) is Tensor and (x.shape, x.dtype, x.device) == (
        buffer.shape,
        buffer.dtype,
        buffer.device,
    )


class GraphStep:
    """One layer, as it was captured. It checks nothing: its plan does."""

    def __init__(self, layer: Any, space: GraphInputs) -> None:
        attention, form = layer.self_attn, space.form
        self.space, self._attention = space, attention

        def before() -> tuple[Tensor, ...]:
            normal = layer.input_layernorm(space.x)
            queries, keys, values = (
                part(normal).view(1, 1, -1, form.head_dim)
                for part in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            if hasattr(attention, "q_norm"):
                queries, keys = attention.q_norm(queries), attention.k_norm(keys)
            rotate = sys.modules[type(layer).__module__].apply_rotary_pos_emb
            rotated = rotate(queries.transpose(1, 2), keys.transpose(1, 2), space.cos, space.sin)
            return *rotated, values.transpose(1, 2)

        def after() -> Tensor:
            x: Tensor = space.x + attention.o_proj(space.mixed)
            return x.add_(layer.mlp(layer.post_attention_layernorm(x)))

        _, self._before, self._heads = capture(before, form.device)
        _, self._after, self._out = capture(after, form.device)

    def run(self, x: Tensor, mask: Tensor | None, cache: Any) -> Tensor:
        attention, (queries, *new) = self._attention, self._heads
        self.space.x.copy_(x)
        self._before()
        keys, values = cache.update(*new, attention.layer_idx)
        mixed, _ = sdpa_attention_forward(
            attention, queries, keys, values, mask, scaling=attention.scaling
        )
        self.space.mixed.copy_(mixed.flatten(2))
        self._after()
        return self._out.clone()
