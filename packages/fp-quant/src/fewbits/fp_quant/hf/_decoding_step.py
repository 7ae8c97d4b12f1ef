"""One token through a Llama-like layer, rounding wherever transformers does.

The weights evict everything else from the caches, so each torch call costs several microseconds.
Hence the fixed buffers, the views made ahead, and the products that are bound to both.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fewbits.kernels import BoundLinear

from .._tensor import QuantizedTensor

Angles = tuple[Tensor, Tensor]


class Workspace:
    """The buffers that all layers of a model share."""

    def __init__(self, layer: Any) -> None:
        attention, like = layer.self_attn, layer.input_layernorm.weight
        size, half = attention.head_dim, attention.head_dim // 2
        counts = attention.q_proj.out_features // size, attention.k_proj.out_features // size
        self.normal: Tensor = like.new_empty(1, 1, len(like))
        self.change = torch.empty_like(self.normal)
        self.gate, self.up = like.new_empty(2, 1, 1, layer.mlp.up_proj.out_features)
        self.mixed = like.new_empty(1, 1, counts[0], size)
        self.values = like.new_empty(1, counts[1], 1, size)

        before, after = like.new_empty(2, 1, sum(counts), 1, size)
        self.queries, self.keys = before.split_with_sizes(counts, 1)
        self.rotated_queries, self.rotated_keys = after.split_with_sizes(counts, 1)
        self._halves, self._rotated = before.view(-1, 1, 2, half), after.view(-1, 2, half)
        self._terms = like.new_empty(sum(counts), 2, 2, half)
        self._left, self._right = self._terms.unbind(2)
        self._angles: Angles | None = None

        self._wide, self._squares = like.new_empty(2, 1, 1, len(like), dtype=torch.float32)
        self._sum = self._wide.new_empty(1, 1)
        self._arrays = self._wide.numpy(), self._squares.numpy(), self._sum.numpy()

    def normalize(self, x: Tensor, weight: Tensor, epsilon: np.float32) -> None:
        """NumPy's calls are cheaper and round alike. Only the order of torch's sum is its own."""
        wide, squares, total = self._arrays
        self._wide.copy_(x)
        np.square(wide, squares)
        torch.sum(self._squares, -1, out=self._sum)
        wide *= np.reciprocal(np.sqrt(total[0, 0] / np.float32(wide.size) + epsilon))
        self.normal.copy_(self._wide).mul_(weight)

    def rotate(self, angles: Angles) -> None:
        if angles is not self._angles:
            (cos_low, cos_high), (sin_low, sin_high) = (table.view(2, -1) for table in angles)
            self._matrix = torch.stack([cos_low, -sin_low, sin_high, cos_high]).view(2, 2, -1)
            self._angles = angles
        torch.mul(self._halves, self._matrix, out=self._terms)
        torch.add(self._left, self._right, out=self._rotated)


def _product(layer: nn.Linear, x: Tensor, out: Tensor) -> Callable[[], object]:
    weight, bias, x, out = layer.weight, layer.bias, x.view(1, 1, -1), out.view(1, 1, -1)
    bound = None
    if type(weight) is QuantizedTensor and not weight._transposed:
        bound = BoundLinear(weight.packed).between(x, out, bias)
    return bound or (lambda: out.copy_(F.linear(x, weight, bias)))


class Step:
    def __init__(self, layer: Any, space: Workspace) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._space, self._attention, self._activation = space, attention, mlp.act_fn.forward
        self._norms = [
            (norm.weight, np.float32(norm.variance_epsilon))
            for norm in (layer.input_layernorm, layer.post_attention_layernorm)
        ]
        self._head_norms = []
        if hasattr(attention, "q_norm"):
            self._head_norms = [(attention.q_norm, space.queries), (attention.k_norm, space.keys)]
        self._q = _product(attention.q_proj, space.normal, space.queries)
        self._k = _product(attention.k_proj, space.normal, space.keys)
        self._v = _product(attention.v_proj, space.normal, space.values)
        self._o = _product(attention.o_proj, space.mixed, space.change)
        self._gate = _product(mlp.gate_proj, space.normal, space.gate)
        self._up = _product(mlp.up_proj, space.normal, space.up)
        self._down = _product(mlp.down_proj, space.up, space.change)

    def __call__(self, x: Tensor, mask: Tensor | None, angles: Angles, cache: Any) -> Tensor:
        space, attention = self._space, self._attention
        space.normalize(x, *self._norms[0])
        self._q()
        self._k()
        self._v()
        for norm, heads in self._head_norms:
            heads.copy_(norm.forward(heads))
        space.rotate(angles)
        keys, values = cache.update(space.rotated_keys, space.values, attention.layer_idx)
        mixed, _ = sdpa_attention_forward(
            attention, space.rotated_queries, keys, values, mask, scaling=attention.scaling
        )
        space.mixed.copy_(mixed)
        self._o()
        x = x + space.change
        space.normalize(x, *self._norms[1])
        self._gate()
        self._up()
        space.up.mul_(self._activation(space.gate))
        self._down()
        return x.add_(space.change)
