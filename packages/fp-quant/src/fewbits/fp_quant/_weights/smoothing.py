"""AWQ's pre-quant scales, which multiply each column of a linear layer's input.

The stored weight was divided by them before it was rounded, so they cannot be folded back into it
while it is packed. They are a buffer of the layer, which a hook applies.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._internals import FORWARD_PRE_HOOKS

NAME = "pre_quant_scale"


def _scale_input(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Pickles hold this function's name."""
    return args[0] * layer.get_buffer(NAME).to(args[0].dtype), *args[1:]


def is_scale(name: str) -> bool:
    return name.endswith(f".{NAME}")


def scale_of(layer: nn.Module) -> Tensor | None:
    hooks = vars(layer)[FORWARD_PRE_HOOKS]
    return layer.get_buffer(NAME) if _scale_input in hooks.values() else None


def add_scales(model: nn.Module, names: Iterable[str]) -> None:
    """Gives the model a buffer of ones for each of these names that is a pre-quant scale's."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in filter(is_scale, names):
        layer = modules.get(name.rpartition(".")[0])
        if not isinstance(layer, nn.Linear):
            raise ValueError(f"{name!r} cannot be applied, since its layer is not an nn.Linear")
        if not hasattr(layer, NAME):
            weight = layer.weight
            ones = torch.ones(layer.in_features, dtype=weight.dtype, device=weight.device)
            layer.register_buffer(NAME, ones)
            layer.register_forward_pre_hook(_scale_input)


@torch.no_grad()
def fold_scales(model: nn.Module) -> None:
    """Multiplies weights that are no longer packed by their scales, and removes those."""
    for layer in model.modules():
        if (scale := scale_of(layer)) is not None:
            layer.get_parameter("weight").mul_(scale)
            delattr(layer, NAME)
            hooks = vars(layer)[FORWARD_PRE_HOOKS]
            del hooks[next(key for key, hook in hooks.items() if hook is _scale_input)]


def check_unscaled(operation: str, layer: nn.Module) -> None:
    if scale_of(layer) is not None:
        raise ValueError(
            f"{operation}: the layer scales its input by AWQ's {NAME}, which its adapter does not "
            "see. Call dequantize_model first."
        )
