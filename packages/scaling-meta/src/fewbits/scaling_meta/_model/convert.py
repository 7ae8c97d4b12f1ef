"""Turns a model's linear layers into FP8 layers, and back."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fewbits.kernels._shared.hooked_forward import change_class
from fewbits.kernels._shared.protocol import declared

from .. import _internals
from .._distributed.all_gather import gather_unquantized
from .._distributed.ranks import require_group
from .._linear.layer import Float8Layer, converted_class, new_metas
from .._scales.model_state import flatten_metas
from .selection import is_linear, obstacles, skipped_modules

M = TypeVar("M", bound=nn.Module)
_NAMED_IN_WARNING = 5


def layers_of(model: nn.Module) -> dict[str, Float8Layer]:
    return {name: m for name, m in model.named_modules() if isinstance(m, Float8Layer)}


def require_module(operation: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operation}: model must be an nn.Module, not {type(model).__name__}.")


def convert(
    model: M,
    recipe: str = "current",
    *,
    skip: str | Iterable[str] = (),
    window_size: int = 16,
    margin: int = 0,
    group: Any = None,
) -> M:
    """Runs each linear layer's matmuls in FP8. Modules and parameters remain the same objects.

    ``skip`` takes module names or globs. Layers that cannot be converted are named in a warning.
    The other options are for the ``delayed`` recipe. ``window_size`` is the length of the amax
    history, and scales are divided by 2^``margin`` for headroom. ``group`` is a process group whose
    ranks share scales, in addition to those that DDP or a device mesh implies.
    """
    require_module("convert", model)
    require_group("convert", group)
    metas = new_metas("convert", recipe, window_size, margin)
    skipped, reasons = skipped_modules(model, skip), obstacles(model)
    chosen = {name: m for name, m in model.named_modules() if is_linear(m) and m not in skipped}
    left = [f"{name!r} ({reasons[m]})" for name, m in chosen.items() if m in reasons]
    if left or not chosen:
        problem = f"left out {_listed(left)}" if left else "found no linear layer to convert"
        warnings.warn(f"convert {problem}. report(model) lists every layer.", stacklevel=2)
    convertible = {name: m for name, m in chosen.items() if m not in reasons}
    guarded = [name for name, m in convertible.items() if "weight" in declared(m, "guarded", ())]
    if guarded:
        warnings.warn(
            f"convert: the weights of {_listed(list(map(repr, guarded)))} are guarded, which keeps "
            "their dtype, but their matmuls still run in FP8. To prevent that, pass skip=.",
            stacklevel=2,
        )
    if metas:
        _keep_scales_resident(model, set(convertible.values()))
    _hide_scales_from_ddp(model, False)
    for module in convertible.values():
        if not isinstance(module, Float8Layer):
            plain: type = type(module)
            change_class(module, converted_class(plain))
        elif (module.recipe, repr(module.scaling_metas)) == (recipe, repr(metas)):
            continue
        assert isinstance(module, Float8Layer)
        module._set_up(recipe, {role: meta.clone() for role, meta in metas.items()})
    flatten_metas(layers_of(model).items(), group)
    _hide_scales_from_ddp(model, True)
    return model


def _keep_scales_resident(model: nn.Module, layers: set[nn.Module]) -> None:
    """A hook of accelerate's that offloads buffers would look for the new ones in its store."""
    hooks = []
    for name, module in model.named_modules():
        for hook in _internals.accelerate_hooks(module):
            if not (getattr(hook, "offload", False) and getattr(hook, "offload_buffers", False)):
                continue
            served = list(module.modules()) if hook.place_submodules else [module]
            if all(m not in layers or getattr(m, "scaling_metas", None) for m in served):
                continue
            if any(True for _ in module.buffers(recurse=hook.place_submodules)):
                raise ValueError(
                    f"convert: accelerate offloads the buffers of {name!r}, and has no place for "
                    "the delayed recipe's. Convert before offloading, or use another recipe."
                )
            hooks.append(hook)
    for hook in hooks:
        hook.offload_buffers = False


def _listed(entries: list[str]) -> str:
    more = len(entries) - _NAMED_IN_WARNING
    return ", ".join(entries[:_NAMED_IN_WARNING]) + (f" and {more} more" if more > 0 else "")


def revert(model: M) -> M:
    """Gives each converted layer its own class back, in place, and drops the scale state."""
    require_module("revert", model)
    layers = layers_of(model).values()
    gather_unquantized(layers)
    _hide_scales_from_ddp(model, False)
    for layer in layers:
        layer._revert()
    return model


def _hide_scales_from_ddp(model: nn.Module, hidden: bool) -> None:
    """Scales already agree across ranks, and broadcasting thousands of buffers would be slow."""
    root = model.module if isinstance(model, DistributedDataParallel) else model
    names = {
        f"{name}.{buffer}".removeprefix(".")
        for name, layer in layers_of(root).items()
        for buffer in layer._scale_buffer_names()
    }
    others = [name for name in vars(root).pop(_internals.DDP_IGNORES, ()) if name not in names]
    if ignored := others + sorted(names if hidden else ()):
        vars(root)[_internals.DDP_IGNORES] = ignored
    if isinstance(model, DistributedDataParallel):
        model.parameters_to_ignore |= names
