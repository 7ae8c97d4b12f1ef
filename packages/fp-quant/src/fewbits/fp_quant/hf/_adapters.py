"""Lets PEFT merge and save adapters on a quantized base."""

from __future__ import annotations

import functools
import sys
from typing import Any

from torch import Tensor, nn

from .._slots import install_plain, slots_of, tied_groups
from .._tensor import QuantizedTensor

_TRAINED_COPY = ".modules_to_save."


def without_packed(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """PEFT stores an adapted embedding with its adapter, but a quantized one cannot change."""
    return {
        name: tensor
        for name, tensor in state.items()
        if _TRAINED_COPY in name or not isinstance(tensor, QuantizedTensor)
    }


def _save(model: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> None:
    state = without_packed(model.state_dict() if state_dict is None else state_dict)
    type(model).save_pretrained(model, *args, state_dict=state, **kwargs)


def _merge(layer: Any, *args: Any, **kwargs: Any) -> None:
    """Into plain weights, since rounding to the old grid would erase most of a small update."""
    only = getattr(layer, "parameter_name", None)  # set where one stack of experts is adapted
    packed = [
        (slot, slot.tensor)
        for slot in slots_of(layer.get_base_layer(), "merge")
        if isinstance(slot.tensor, QuantizedTensor) and only in (None, slot.name)
    ]
    try:
        # This unties the weight, as it must: the adapter never acted on its other uses.
        for slot, weight in packed:
            slot.put(nn.Parameter(weight.dequantize().contiguous(), requires_grad=False))
        type(layer).merge(layer, *args, **kwargs)
    finally:
        if not layer.merged:
            for slot, weight in packed:
                slot.put(weight)


def _unpack_trained_copies(model: nn.Module) -> None:
    for group in tied_groups(slots_of(model, "get_peft_model")):
        weight = group[0].tensor
        if isinstance(weight, QuantizedTensor) and any(_TRAINED_COPY in s.name for s in group):
            install_plain(group, weight.dequantize().contiguous())
            group[0].tensor.requires_grad_(weight.requires_grad)


def _equip(wrapper: nn.Module, name: str, wrapped: nn.Module | None) -> None:
    if name not in ("base_layer", "base_model") or wrapped is None or "peft" not in sys.modules:
        return
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    if not any(isinstance(weight, QuantizedTensor) for weight in wrapped.parameters()):
        return
    if isinstance(wrapper, BaseTunerLayer):
        wrapper.__dict__["merge"] = functools.partial(_merge, wrapper)
    elif isinstance(wrapper, PeftModel):
        _unpack_trained_copies(wrapped)
        wrapper.__dict__["save_pretrained"] = functools.partial(_save, wrapper)


def register_with_peft() -> None:
    # PEFT's own way, _register_custom_module, needs a call on each config, and is lost when an
    # adapter is saved. This hook sees PEFT wrap a module, however the adapter was made or loaded.
    nn.modules.module.register_module_module_registration_hook(_equip)


def merge_adapters(model: Any) -> Any:
    """``merge_and_unload`` that first raises ValueError if any adapter is not finite.

    It also takes a model that was quantized after it got its adapters. Returns the base, changed
    in place: the adapted weights become plain ones, and the others stay packed.
    """
    if not hasattr(model, "merge_and_unload"):
        raise TypeError(f"merge_adapters: the model must be PEFT's, not {type(model).__name__}.")
    for name, parameter in model.named_parameters():
        if not (isinstance(parameter, QuantizedTensor) or parameter.isfinite().all()):
            raise ValueError(f"merge_adapters: {name!r} holds NaN or infinite values.")
    for module in model.modules():
        _equip(module, "base_layer", module._modules.get("base_layer"))
    return model.merge_and_unload()
