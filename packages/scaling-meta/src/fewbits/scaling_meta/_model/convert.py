"""Turns a model's linear layers and stacked experts into FP8 or FP4 layers, and back."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fewbits.kernels._shared.hooked_forward import change_class
from fewbits.kernels._shared.protocol import declared

from .. import _internals
from .._distributed.all_gather import gather_unquantized
from .._distributed.ranks import require_group
from .._linear.converted import ConvertedLayer, converted_class, new_metas
from .._linear.recipes import RECIPES
from .._scales.meta import ScalingMeta
from .._scales.model_state import flatten_metas
from .._scales.noise import NoiseClock, require_seed
from .selection import (
    Recipes,
    Skip,
    assigned_recipes,
    mixin_for,
    obstacles,
    recipe_rules,
    skipped_modules,
    weights_of,
)

M = TypeVar("M", bound=nn.Module)
_NAMED_IN_WARNING = 5


def layers_of(model: nn.Module) -> dict[str, ConvertedLayer]:
    return {name: m for name, m in model.named_modules() if isinstance(m, ConvertedLayer)}


def require_module(operation: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operation}: model must be an nn.Module, not {type(model).__name__}.")


def convert(
    model: M,
    recipe: Recipes = "current",
    *,
    skip: Skip = (),
    window_size: int = 16,
    margin: int = 0,
    group: Any = None,
    seed: int = 0,
) -> M:
    """Runs the matmuls of linear layers and of transformers' stacked experts in FP8 or FP4.

    Modules and parameters stay the same objects.

    ``recipe`` may map module names or globs to recipes. The first match decides, None stands for
    high precision, and a layer that nothing matches is left as it is. So are those in ``skip``,
    which takes names, globs, or a function of a layer's name and module. Layers that cannot be
    converted are named in a warning. Call it again to change the recipes between two steps.

    ``seed`` is for FP4's stochastic rounding. The other options are for the ``delayed`` recipe.
    ``window_size`` is the length of the amax history, and scales are divided by 2^``margin`` for
    headroom. ``group`` is a process group whose ranks share scales, in addition to those that DDP
    or a device mesh implies.
    """
    require_module("convert", model)
    require_group("convert", group)
    require_seed("convert", seed)
    names = {name for name in recipe_rules("convert", recipe).values() if name}
    metas = new_metas("convert", names, window_size, margin)
    assigned, skipped = assigned_recipes(model, recipe), skipped_modules(model, skip)
    assigned = {layer: name for layer, name in assigned.items() if layer not in skipped}
    chosen = _convertible(model, assigned)
    dropped = [m for m in layers_of(model).values() if m in assigned and assigned[m] is None]
    stateful = {
        module
        for module, name in chosen.items()
        if (RECIPES[name].delayed or RECIPES[name].stochastic)
        and getattr(module, "recipe", None) != name
    }
    hooks = _hooks_that_offload_buffers(model, stateful)
    # A weight that arrived in FP8 would be rounded twice on its way to FP4.
    gather_unquantized(dropped + [m for m, name in chosen.items() if RECIPES[name].is_fp4])
    for hook in hooks:
        hook.offload_buffers = False
    _hide_scales_from_ddp(model, False)
    for layer in dropped:
        layer._revert()
    clock = NoiseClock(seed)
    # Unlike its name, a layer's place is the same inside DDP and the other wrappers.
    for place, module in enumerate(filter(mixin_for, model.modules())):
        if name := chosen.get(module):
            _with_recipe(module, name, metas)._follow_clock(clock, place)
    flatten_metas(layers_of(model).items(), group)
    _hide_scales_from_ddp(model, True)
    return model


def _convertible(model: nn.Module, assigned: dict[nn.Module, str | None]) -> dict[nn.Module, str]:
    """The layers that have a recipe and can take it, with a warning of the others."""
    reasons = obstacles(model)
    chosen = {name: m for name, m in model.named_modules() if assigned.get(m)}
    left = [f"{name!r} ({reasons[m]})" for name, m in chosen.items() if m in reasons]
    if left or not assigned:
        problem = f"left out {_listed(left)}" if left else "found no linear layer to convert"
        warnings.warn(f"convert {problem}. report(model) lists every layer.", stacklevel=3)
    convertible = {name: m for name, m in chosen.items() if m not in reasons}
    guarded = [
        n for n, m in convertible.items() if weights_of(m).keys() & declared(m, "guarded", ())
    ]
    if guarded:
        warnings.warn(
            f"convert: the weights of {_listed(list(map(repr, guarded)))} are guarded, which keeps "
            "their dtype, but their matmuls still run in FP8 or FP4. To prevent that, pass skip=.",
            stacklevel=3,
        )
    return {m: name for m, name in assigned.items() if name and m not in reasons}


def _with_recipe(module: Any, recipe: str, delayed: dict[str, ScalingMeta]) -> ConvertedLayer:
    """A layer that has the recipe already keeps its state."""
    metas = delayed if RECIPES[recipe].delayed else {}
    if not isinstance(module, ConvertedLayer):
        plain: type = type(module)
        mixin: Any = mixin_for(module)
        change_class(module, converted_class(plain, mixin))
    elif (module.recipe, repr(module.scaling_metas)) == (recipe, repr(metas)):
        return module
    assert isinstance(module, ConvertedLayer)
    module._set_up(recipe, {role: meta.clone() for role, meta in metas.items()})
    return module


def _hooks_that_offload_buffers(model: nn.Module, layers: set[nn.Module]) -> list[Any]:
    """Hooks of accelerate's that would look for the layers' new buffers in their store."""
    hooks = []
    for name, module in model.named_modules():
        for hook in _internals.accelerate_hooks(module):
            if not (getattr(hook, "offload", False) and getattr(hook, "offload_buffers", False)):
                continue
            served = list(module.modules()) if hook.place_submodules else [module]
            if layers.isdisjoint(served):
                continue
            if any(True for _ in module.buffers(recurse=hook.place_submodules)):
                raise ValueError(
                    f"convert: accelerate offloads the buffers of {name!r}, and has no place for "
                    "this recipe's. Convert before offloading, or use another recipe."
                )
            hooks.append(hook)
    return hooks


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
