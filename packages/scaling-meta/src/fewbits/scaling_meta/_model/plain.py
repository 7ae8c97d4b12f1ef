"""A converted model's state dict as the unconverted model would give it."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import nn

from .._scales.module import ScalingModule
from .convert import require_module


def modules_with_scales(model: nn.Module) -> dict[str, ScalingModule]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, ScalingModule) and module._scale_buffer_names()
    }


def _drop_scales(module: ScalingModule, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name in module._scale_buffer_names():
        state.pop(prefix + name, None)  # the hook may be there twice


def scales_left_out(model: nn.Module) -> contextlib.ExitStack:
    """Until the result is closed, the model's state dict has no scales."""
    # Wrappers rename their modules' keys, so only a hook can tell which keys are a layer's.
    hooks = contextlib.ExitStack()
    for module in modules_with_scales(model).values():
        hooks.enter_context(module.register_state_dict_post_hook(_drop_scales))  # type: ignore[no-untyped-call]
    return hooks


def plain_state_dict(model: nn.Module) -> dict[str, Any]:
    """``model.state_dict()`` without the scales, so that an unconverted model loads it strictly.

    The model stays converted, and the tensors are not copied. To resume, save ``state_dict()``.
    """
    require_module("plain_state_dict", model)
    with scales_left_out(model):
        return model.state_dict()
