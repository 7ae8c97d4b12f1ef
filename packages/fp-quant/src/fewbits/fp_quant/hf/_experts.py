"""transformers' experts interface, with one grouped matmul for each quantized stack.

Its own implementations sort and copy the tokens, or copy an expert for each token.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .._internals import no_subclass_torch_function
from .._io.folder.manifest import METHOD
from .._tensor.matmul import KERNEL_DTYPES, grouped_matmul, rounded_input
from .._tensor.quantized import QuantizedTensor
from ._internals import EXPERTS, apply_gate, apply_post_expert_norm

# "eager" and the kernels of other libraries are a user's own choice.
_REPLACED = "auto", "grouped_mm", "batched_mm"


def _stored(module: Any, name: str) -> Any:
    """While LoRA is active on a stack, the attribute holds the sum of the stack and the update."""
    if nn.utils.parametrize.is_parametrized(module, name):
        return getattr(module.parametrizations[name], "original", None)
    return getattr(module, name)


def _is_fused(x: Tensor, stack: Tensor) -> bool:
    return type(stack) is QuantizedTensor and x.dtype in KERNEL_DTYPES


def _project(module: Any, name: str, x: Tensor, experts: Tensor) -> Tensor:
    """[tokens, top_k, features], from an input for each token or for each of its experts."""
    stack, inner_is_last = getattr(module, name), not module.is_transposed
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    if _is_fused(x, stack):
        out = grouped_matmul(x, stack, experts, bias, inner_is_last=inner_is_last)
        if out is not None:
            return out
    stored = _stored(module, name)
    values = stack.dequantize() if type(stack) is QuantizedTensor else stack
    x = x if x.ndim > experts.ndim else x[:, None].expand(*experts.shape, -1)
    matrices = (values if inner_is_last else values.mT).unbind()
    out = x.new_zeros(*experts.shape, len(matrices[0]))
    for index in experts[experts < len(matrices)].unique().tolist():
        chosen = experts == index
        rows = rounded_input(x[chosen], stored[index], inner_is_last=inner_is_last)
        addend = None if bias is None else bias[index]
        out[chosen] = F.linear(rows, matrices[index], addend).to(out.dtype)
    return out


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    with no_subclass_torch_function():
        is_fused = all(_is_fused(hidden_states, getattr(module, name)) for name in names)
    if not (is_fused or any(getattr(_stored(module, n), "activations", None) for n in names)):
        default = ALL_EXPERTS_FUNCTIONS["grouped_mm"]
        out: Tensor = default(module, hidden_states, top_k_index, top_k_weights)
        return out
    inner = _project(module, names[0], hidden_states, top_k_index).flatten(0, 1)
    inner = apply_gate(module, inner) if module.has_gate else module.act_fn(inner)
    out = _project(module, names[1], inner.unflatten(0, top_k_index.shape), top_k_index)
    if getattr(module, "has_post_expert_norm", False):
        out = apply_post_expert_norm(module, out.flatten(0, 1), top_k_index.flatten()).view_as(out)
    return (out * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _configs(model: nn.Module) -> Iterator[Any]:
    """Those of the modules that use the interface."""
    for module in model.modules():
        if {"config", "has_gate", "is_transposed"} <= vars(module).keys():
            yield module.config


def use_grouped_experts(model: nn.Module) -> None:
    for config in _configs(model):
        if getattr(config, EXPERTS, None) in _REPLACED:
            setattr(config, EXPERTS, METHOD)


def use_default_experts(model: nn.Module) -> None:
    for config in _configs(model):
        if getattr(config, EXPERTS, None) == METHOD:
            setattr(config, EXPERTS, "auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm")


ALL_EXPERTS_FUNCTIONS.register(METHOD, experts_forward)
