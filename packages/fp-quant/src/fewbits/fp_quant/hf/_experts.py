"""transformers' experts interface, with one grouped matmul for each quantized stack.

Its own implementations sort and copy the tokens, or copy an expert for each token.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from fewbits.kernels._shared.protocol import declared

from .._internals import no_subclass_torch_function
from .._io.folder.manifest import METHOD
from .._tensor.matmul import grouped_matmul, rounded_input
from .._tensor.quantized import QuantizedTensor
from .._weights.fake import is_fake_quantized
from ._internals import EXPERTS, apply_gate, apply_post_expert_norm

# "eager" and the kernels of other libraries are a user's own choice.
_REPLACED = "auto", "grouped_mm", "batched_mm"
_DEFAULT = "auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"


def _stored(module: Any, name: str) -> Any:
    """While LoRA is active on a stack, the attribute holds the sum of the stack and the update."""
    if nn.utils.parametrize.is_parametrized(module, name):
        return module.parametrizations[name].original
    return getattr(module, name)


def _fused(module: Any, name: str, x: Tensor, experts: Tensor) -> Tensor | None:
    stack = getattr(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    with no_subclass_torch_function():  # or each look at the stack's shape would go through Python
        is_plain = type(stack) is QuantizedTensor and not (is_compiling() or stack.requires_grad)
        if is_plain and stack._transposed == module.is_transposed:
            out: Tensor | None = (stack._bound_experts or stack._bind_experts())(x, experts, bias)
            if out is not None:
                return out
        return grouped_matmul(x, stack, experts, bias, inner_is_last=not module.is_transposed)


def _one_by_one(module: Any, name: str, x: Tensor, experts: Tensor) -> Tensor:
    """For fp64, and for an adapted stack, whose inputs are rounded as the stored one says."""
    stack, stored = getattr(module, name), _stored(module, name)
    inner_is_last = not module.is_transposed
    biases = getattr(module, f"{name}_bias") if module.has_bias else None
    matrices = (stack if inner_is_last else stack.mT).unbind()
    x = x if x.ndim > experts.ndim else x[:, None].expand(*experts.shape, -1)
    out = x.new_zeros(*experts.shape, len(matrices[0]))
    for index in experts[experts < len(matrices)].unique().tolist():
        chosen, bias = experts == index, None if biases is None else biases[index]
        rows = x[chosen]
        if stored is not stack:  # a packed matrix rounds them itself
            rows = rounded_input(rows, stored[index], inner_is_last=inner_is_last)
        out[chosen] = F.linear(rows, matrices[index], bias).to(out.dtype)
    return out


def _project(module: Any, name: str, x: Tensor, experts: Tensor) -> Tensor:
    """[tokens, top_k, features], from an input for each token or for each of its experts."""
    out = _fused(module, name, x, experts)
    return _one_by_one(module, name, x, experts) if out is None else out


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    is_packed = all(type(getattr(module, name)) is QuantizedTensor for name in names)
    if not (is_packed or any(getattr(_stored(module, n), "activations", None) for n in names)):
        out: Tensor = ALL_EXPERTS_FUNCTIONS[_DEFAULT](
            module, hidden_states, top_k_index, top_k_weights
        )
        return out
    inner = _project(module, names[0], hidden_states, top_k_index).flatten(0, 1)
    inner = apply_gate(module, inner) if module.has_gate else module.act_fn(inner)
    out = _project(module, names[1], inner.view(*top_k_index.shape, inner.shape[1]), top_k_index)
    if getattr(module, "has_post_expert_norm", False):
        ids = top_k_index.flatten().clamp(max=module.num_experts - 1)  # one more stands for none
        out = apply_post_expert_norm(module, out.flatten(0, 1), ids).view_as(out)
    return (out * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def _modules_of_experts(model: nn.Module) -> list[Any]:
    """Those that use the interface."""
    return [m for m in model.modules() if {"config", "has_gate", "is_transposed"} <= vars(m).keys()]


def use_grouped_experts(model: nn.Module) -> None:
    """For a model with stacks that are quantized or train as such, or have no values yet."""
    for module in _modules_of_experts(model):
        may_be_packed = is_fake_quantized(module) or any(
            isinstance(p, QuantizedTensor) or p.is_meta or declared(p, "stands_for")
            for p in module.parameters()
        )
        if may_be_packed and getattr(module.config, EXPERTS, None) in _REPLACED:
            setattr(module.config, EXPERTS, METHOD)


def use_default_experts(model: nn.Module) -> None:
    for module in _modules_of_experts(model):
        if getattr(module.config, EXPERTS, None) == METHOD:
            setattr(module.config, EXPERTS, _DEFAULT)


ALL_EXPERTS_FUNCTIONS.register(METHOD, experts_forward)
