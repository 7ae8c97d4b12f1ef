"""The private names of transformers, PEFT and diffusers that we need, for lack of public ones.

tests-integration/hf/test_hf_internals.py fails when one of them moves or changes its meaning.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

# Keys of vars(config).
ATTENTION = "_attn_implementation_internal"
EXPERTS = "_experts_implementation_internal"
IS_QUANTIZED = "_is_quantized"
# A key of vars(model): how from_pretrained renamed and fused tensors, which saving reverses.
WEIGHT_CONVERSIONS = "_weight_conversions"
# A key of vars(model) in diffusers, which can add a setting to a config but not remove one.
DIFFUSERS_CONFIG = "_internal_dict"


def build_model(kind: Any, config: Any) -> Any:
    """What ``AutoModel.from_config`` does, for a class that is already chosen."""
    return kind._from_config(config)


def dtype_overrides(model: Any) -> dict[str, torch.dtype]:
    """Patterns for the tensors that from_pretrained does not cast to the config's dtype."""
    return dict(model._get_dtype_plan(model.config.dtype))


def names_never_saved(model: Any) -> Collection[str]:
    return model._keys_to_ignore_on_save or ()


def patterns_that_may_be_missing(model: Any) -> Collection[str]:
    return model._keys_to_ignore_on_load_missing or ()


def has_own_adapters(model: Any) -> bool:
    """Whether transformers' ``add_adapter`` or ``load_adapter`` was called on the model."""
    return getattr(model, "_hf_peft_config_loaded", False)


def move_adapter_to_base_layer(layer: Any, adapter_name: str) -> None:
    """Gives a PEFT layer's adapter the device and dtype of its base weight."""
    layer._move_adapter_to_device_of_base_layer(adapter_name)


def apply_gate(experts: Any, gate_and_up: torch.Tensor) -> torch.Tensor:
    """The activation of a module of experts, which models override."""
    out: torch.Tensor = experts._apply_gate(gate_and_up)
    return out


def apply_post_expert_norm(experts: Any, rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    out: torch.Tensor = experts._apply_post_expert_norm(rows, ids)
    return out
