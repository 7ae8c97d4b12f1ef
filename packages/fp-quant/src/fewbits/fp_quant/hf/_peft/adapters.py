"""Lets PEFT make, merge and save adapters on a quantized base model."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..._frameworks.saving import shallow_copy
from ..._internals import own_children
from ..._slots import install_plain, slots_of, tied_groups
from ..._tensor.quantized import QuantizedTensor
from ..._weights.smoothing import check_unscaled
from .base_record import check_base, record_base, silence_notice
from .initialization import adapted_weights, loftq_init, update_layer

_TRAINED_COPY = ".modules_to_save."
_WRAPPED = "base_layer", "base_model"
_WATCHED = {*_WRAPPED, "model", "prompt_encoder"}


def without_packed(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """PEFT stores an adapted embedding with its adapter, but a quantized one cannot change."""
    return {
        name: tensor
        for name, tensor in state.items()
        if _TRAINED_COPY in name or not isinstance(tensor, QuantizedTensor)
    }


def _save(model: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> None:
    save, stand_in = type(model).save_pretrained, shallow_copy(model)
    # Read late, because converting a PiSSA adapter loads another one during the save.
    vars(stand_in)["state_dict"] = lambda: without_packed(model.state_dict())
    save(stand_in, *args, state_dict=state_dict and without_packed(state_dict), **kwargs)
    options = inspect.signature(save).bind(model, *args, **kwargs).arguments
    if options.get("is_main_process", True):
        for name in options.get("selected_adapters") or model.peft_config:
            record_base(model, Path(options["save_directory"], "" if name == "default" else name))


def _merge(layer: Any, *args: Any, **kwargs: Any) -> None:
    """Leaves the weights unquantized, since rounding again would erase most of a small update."""
    check_unscaled("merge", layer.get_base_layer())
    packed = adapted_weights(layer)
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


def _override_methods(wrapper: nn.Module) -> None:
    """On this one object, a PEFT layer or model that wraps quantized weights."""
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    methods: dict[str, Any] = {}
    if isinstance(wrapper, BaseTunerLayer):
        methods = {"merge": _merge, "update_layer": update_layer, "loftq_init": loftq_init}
    elif isinstance(wrapper, PeftModel):
        methods = {"save_pretrained": _save}
    for name, method in methods.items():
        if hasattr(type(wrapper), name):
            vars(wrapper)[name] = functools.partial(method, wrapper)


def _has_quantized(module: nn.Module | None) -> bool:
    return module is not None and any(isinstance(p, QuantizedTensor) for p in module.parameters())


def adapt_wrappers(model: nn.Module) -> None:
    """For a model that was quantized after it got its adapters."""
    if "peft" in sys.modules:
        for module in model.modules():
            if any(_has_quantized(own_children(module).get(name)) for name in _WRAPPED):
                _override_methods(module)


def _check_first_injection(tuner: Any, base: nn.Module) -> None:
    """A tuner gets its model before its config. The override removes itself when it is called."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        del tuner.inject_adapter
        for config in tuner.peft_config.values():
            check_base(config, base)
        return tuner.inject_adapter(*args, **kwargs)

    tuner.inject_adapter = checked


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name not in _WATCHED or child is None or "peft" not in sys.modules:
        return
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer

    if name == "model" and isinstance(parent, BaseTuner) and name not in own_children(parent):
        _check_first_injection(parent, child)
    elif name == "prompt_encoder" and isinstance(parent, PeftModel):  # which has no tuner
        for config in parent.peft_config.values():
            check_base(config, parent.base_model)
    elif name == "base_layer" and isinstance(parent, BaseTunerLayer) and _has_quantized(child):
        _override_methods(parent)
    elif name == "base_model" and isinstance(parent, PeftModel) and _has_quantized(child):
        _override_methods(parent)
        _unpack_trained_copies(child)


def register_with_peft() -> None:
    """Installs torch's hook for new submodules, which sees PEFT wrap a module by any route.

    PEFT's own way, _register_custom_module, needs a call on each config, and is lost when an
    adapter is saved. A hook on our own modules would not do either: the check of an adapter's base
    model matters most when that model is not quantized.
    """
    if importlib.util.find_spec("peft"):
        nn.modules.module.register_module_module_registration_hook(_on_new_child)
        silence_notice()


def merge_adapters(model: Any) -> Any:
    """``merge_and_unload`` that first raises ValueError if any adapter is not finite.

    Returns the base model, changed in place: the adapted weights become unquantized ones, and the
    others stay packed.
    """
    if not hasattr(model, "merge_and_unload"):
        raise TypeError(f"merge_adapters: the model must be PEFT's, not {type(model).__name__}.")
    for name, parameter in model.named_parameters():
        if not (isinstance(parameter, QuantizedTensor) or parameter.isfinite().all()):
            raise ValueError(f"merge_adapters: {name!r} holds NaN or infinite values.")
    adapt_wrappers(model)
    return model.merge_and_unload()
