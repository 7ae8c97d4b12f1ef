"""One token through a Llama-like layer, with the same roundings as in transformers.

The weights evict everything else from the caches, so each torch call costs several microseconds.
Hence the fixed buffers, the views made ahead, and the matmuls that are bound to both.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import ACT2CLS
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..._tensor.quantized import QuantizedTensor

Angles = tuple[Tensor, Tensor]
_ONE = np.float32(1)


class Form(NamedTuple):
    """A layer's dtype, device and widths."""

    dtype: torch.dtype
    device: torch.device
    hidden: int
    intermediate: int
    queries: int
    keys: int
    head_dim: int


def form_of(layer: Any) -> Form:
    attention, norm = layer.self_attn, layer.input_layernorm.weight
    widths = [
        part.weight.shape[0] for part in (layer.mlp.up_proj, attention.q_proj, attention.k_proj)
    ]
    return Form(
        norm.dtype, norm.device, len(norm), widths[0], widths[1], widths[2], attention.head_dim
    )


def _is_row(x: Any, width: int, dtype: torch.dtype) -> bool:
    return type(x) is Tensor and x.shape == (1, 1, width) and x.dtype is dtype and x.is_cpu


class Workspace:
    """The buffers that the layers of one form share, in one thread."""

    def __init__(self, form: Form) -> None:
        like = torch.empty(0, dtype=form.dtype, device="cpu")
        size, half = form.head_dim, form.head_dim // 2
        counts = form.queries // size, form.keys // size
        self.form = form
        self.normal = like.new_empty(1, 1, form.hidden)
        self.change = torch.empty_like(self.normal)
        self.gate, self.up = like.new_empty(2, 1, 1, form.intermediate)
        self.mixed = like.new_empty(1, 1, counts[0], size)
        self.mixed_heads = self.mixed.transpose(1, 2)
        self.values = like.new_empty(1, counts[1], 1, size)

        before, after = like.new_empty(2, 1, sum(counts), 1, size)
        self.queries, self.keys = before.split_with_sizes(counts, 1)
        self.rotated_queries, self.rotated_keys = after.split_with_sizes(counts, 1)
        self._halves, self._rotated = before.view(-1, 1, 2, half), after.view(-1, 2, half)
        self._terms = like.new_empty(sum(counts), 2, 2, half)
        self._left, self._right = self._terms.unbind(2)
        self.angles: Angles | None = None

        self._wide, self._squares = like.new_empty(2, 1, 1, form.hidden, dtype=torch.float32)
        self._sum = self._wide.new_empty(1, 1)
        self._arrays = self._wide.numpy(), self._squares.numpy(), self._sum.numpy()
        self._width = np.float32(form.hidden)

    def normalize(self, x: Tensor, weight: Tensor, epsilon: np.float32) -> None:
        """NumPy's calls are cheaper and round alike. The sum is torch's, to keep its order."""
        wide, squares, total = self._arrays
        self._wide.copy_(x)
        np.square(wide, squares)
        torch.sum(self._squares, -1, out=self._sum)
        # A square root in fp64, rounded to fp32, equals the one computed in fp32.
        wide *= _ONE / np.float32(math.sqrt(total[0, 0] / self._width + epsilon))
        self.normal.copy_(self._wide).mul_(weight)

    def accept(self, x: Tensor, angles: Angles) -> bool:
        """Whether the input and the rotary angles fit the buffers. If so, it keeps the angles."""
        form = self.form
        if angles is not self.angles:
            if not all(_is_row(table, form.head_dim, form.dtype) for table in angles):
                return False
            (cos_low, cos_high), (sin_low, sin_high) = (table.view(2, -1) for table in angles)
            self._matrix = torch.stack([cos_low, -sin_low, sin_high, cos_high]).view(2, 2, -1)
            self.angles = angles
        return _is_row(x, form.hidden, form.dtype)

    def rotate(self) -> None:
        torch.mul(self._halves, self._matrix, out=self._terms)
        torch.add(self._left, self._right, out=self._rotated)


def _matmul(layer: nn.Linear, x: Tensor, out: Tensor) -> Callable[[], object]:
    weight, bias, x, out = layer.weight, layer.bias, x.view(1, 1, -1), out.view(1, 1, -1)
    bound = None
    if type(weight) is QuantizedTensor and weight._bound is not None:
        bound = weight._bound.between(x, out, bias)
    return bound or (lambda: out.copy_(F.linear(x, weight, bias)))


class _AttentionRecorder(TorchFunctionMode):
    call: tuple[Any, dict[str, Any]] = (), {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            self.call = args, kwargs or {}
        return func(*args, **kwargs or {})


def _unmasked_attention(attention: Any, space: Workspace) -> dict[str, Any] | None:
    """The options with which transformers calls torch, if it passes the tensors on as they are."""
    queries = torch.zeros_like(space.rotated_queries)
    keys, values = space.values.new_zeros(2, 1, space.values.shape[1], 2, space.form.head_dim)
    with _AttentionRecorder() as recorder:
        sdpa_attention_forward(attention, queries, keys, values, None, scaling=attention.scaling)
    args, options = recorder.call
    is_direct = [*map(id, args)] == [id(queries), id(keys), id(values)]
    return options if is_direct and options.get("attn_mask") is None else None


class Step:
    """One layer, bound to a workspace. It checks nothing: its plan does."""

    def __init__(self, layer: Any, space: Workspace) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.space, self._attention, self._activation = space, attention, mlp.act_fn.forward
        if type(mlp.act_fn) is ACT2CLS["silu"]:
            self._activation = partial(F.silu, inplace=True)
        self._norms = [
            (norm.weight, np.float32(norm.variance_epsilon))
            for norm in (layer.input_layernorm, layer.post_attention_layernorm)
        ]
        self._unmasked = _unmasked_attention(attention, space)
        self._head_norms = []
        if hasattr(attention, "q_norm"):
            self._head_norms = [(attention.q_norm, space.queries), (attention.k_norm, space.keys)]
        self._q = _matmul(attention.q_proj, space.normal, space.queries)
        self._k = _matmul(attention.k_proj, space.normal, space.keys)
        self._v = _matmul(attention.v_proj, space.normal, space.values)
        self._o = _matmul(attention.o_proj, space.mixed, space.change)
        self._gate = _matmul(mlp.gate_proj, space.normal, space.gate)
        self._up = _matmul(mlp.up_proj, space.normal, space.up)
        self._down = _matmul(mlp.down_proj, space.up, space.change)

    def run(self, x: Tensor, mask: Tensor | None, cache: Any) -> Tensor:
        space, attention = self.space, self._attention
        space.normalize(x, *self._norms[0])
        self._q()
        self._k()
        self._v()
        for norm, heads in self._head_norms:
            heads.copy_(norm.forward(heads))
        space.rotate()
        keys, values = cache.update(space.rotated_keys, space.values, attention.layer_idx)
        inputs = space.rotated_queries, keys, values
        if mask is None and self._unmasked is not None:
            space.mixed_heads.copy_(F.scaled_dot_product_attention(*inputs, **self._unmasked))
        else:
            mixed, _ = sdpa_attention_forward(attention, *inputs, mask, scaling=attention.scaling)
            space.mixed.copy_(mixed)
        self._o()
        x = x + space.change
        space.normalize(x, *self._norms[1])
        self._gate()
        self._up()
        space.up.mul_(self._activation(space.gate))
        self._down()
        return x.add_(space.change)
