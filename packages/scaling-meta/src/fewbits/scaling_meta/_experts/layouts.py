"""A mixin for each of transformers' modules of stacked experts, with that module's ``forward``."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _internals
from .layer import Float8Experts, equal_bounds, routed

_INTERFACE = "transformers.integrations.moe"


class RoutedExperts(Float8Experts):
    """For the many families that use the experts interface, whose attributes state the layout."""

    _weight_names = "gate_up_proj", "up_proj", "down_proj"
    has_gate: bool
    has_bias: bool
    is_transposed: bool
    act_fn: Any

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return routed(self._run, hidden_states, top_k_index, top_k_weights, self.num_experts)

    def _run(self, x: Tensor, bounds: Tensor, ids: Tensor) -> Tensor:
        if self.has_gate:
            inner = _internals.apply_gate(self, self._project(x, "gate_up_proj", bounds))
        else:
            inner = self.act_fn(self._project(x, "up_proj", bounds))
        out = self._project(inner, "down_proj", bounds)
        if getattr(self, "has_post_expert_norm", False):
            return _internals.apply_post_expert_norm(self, out, ids.clamp(0, self.num_experts - 1))
        return out

    def _project(self, x: Tensor, name: str, bounds: Tensor) -> Tensor:
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        return self._multiply(x, name, bounds, inputs_first=self.is_transposed, bias=bias)


class Llama4Experts(Float8Experts):
    """Each expert gets an equal run of the rows."""

    _weight_names = "gate_up_proj", "down_proj"
    act_fn: Any

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.flatten(0, -2)
        bounds = equal_bounds(x, self.num_experts)
        gate, up = self._multiply(x, "gate_up_proj", bounds, inputs_first=True).chunk(2, -1)
        return self._multiply(self.act_fn(gate) * up, "down_proj", bounds, inputs_first=True)


class ParallelExperts(Float8Experts):
    """One stack, for rows that the caller has sorted, as in JetMoE."""

    def forward(self, inputs: Tensor, expert_size: Sequence[int]) -> Tensor:
        bounds = torch.tensor([0, *itertools.accumulate(expert_size)], device="cpu")
        return self._multiply(inputs, "weight", bounds, inputs_first=False)


class DbrxExperts(Float8Experts):
    """The stacks belong to a child, and each is stored as one tall matrix."""

    _weight_names = "mlp.w1", "mlp.v1", "mlp.w2"
    mlp: Any

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = hidden_states.flatten(0, -2)
        out = routed(self._run, x, top_k_index, top_k_weights, self.num_experts)
        return out.view(hidden_states.shape[0], -1, x.shape[1])

    def _run(self, x: Tensor, bounds: Tensor, _: Tensor) -> Tensor:
        gate, up = (self._multiply(x, n, bounds, inputs_first=False) for n in ("mlp.w1", "mlp.v1"))
        inner = self.mlp.activation_fn(gate) * up
        return self._multiply(inner, "mlp.w2", bounds, inputs_first=True)


class InklingSharedExperts(Float8Experts):
    """Every token goes through every expert."""

    _weight_names = "gate_proj", "up_proj", "down_proj"
    n_shared_experts: int
    act_fn: Any

    def forward(self, hidden_states: Tensor, gammas: Tensor) -> Tensor:
        experts = self.n_shared_experts
        x = hidden_states.flatten(0, -2).repeat(experts, 1)
        bounds = equal_bounds(x, experts)
        gate, up = (
            self._multiply(x, n, bounds, inputs_first=False) for n in self._weight_names[:2]
        )
        inner = self.act_fn(gate) * up * gammas.reshape(-1, experts).T.reshape(-1, 1)
        out = self._multiply(inner, "down_proj", bounds, inputs_first=False)
        return out.view(experts, *hidden_states.shape).float().sum(0).to(hidden_states.dtype)


_BY_CLASS_NAME: dict[str, type[Float8Experts]] = {
    "Llama4TextExperts": Llama4Experts,
    "JetMoeParallelExperts": ParallelExperts,
    "DbrxExperts": DbrxExperts,
    "InklingSharedExperts": InklingSharedExperts,
}


def experts_layout(module: nn.Module) -> tuple[type, type[Float8Experts]] | None:
    """The class whose ``forward`` a mixin can stand in for, and that mixin."""
    for kind in type(module).__mro__:
        # The interface's decorator gives its wrapper the name and module of what it wraps.
        if getattr(vars(kind).get("forward"), "__globals__", {}).get("__name__") == _INTERFACE:
            return kind, RoutedExperts
        if kind.__name__ in _BY_CLASS_NAME and kind.__module__.startswith("transformers."):
            return kind, _BY_CLASS_NAME[kind.__name__]
    return None
