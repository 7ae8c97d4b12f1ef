"""Which modules are converted to which recipe, and why the others are not."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from fewbits.kernels._shared.hooked_forward import runs_class_forward
from fewbits.kernels._shared.patterns import NameIndex
from fewbits.kernels._shared.protocol import local_part

from .._experts.layouts import experts_layout
from .._linear.converted import ConvertedLayer
from .._linear.layer import DTYPES, Float8Layer, is_conv1d
from .._linear.recipes import FP4Recipe, recipe_name

Recipes = str | FP4Recipe | Mapping[str, str | FP4Recipe | None]
Skip = str | Iterable[str] | Callable[[str, nn.Module], bool]


def _linear_base(module: nn.Module) -> type | None:
    return next((k for k in type(module).__mro__ if k is nn.Linear or is_conv1d(k)), None)


def is_linear(module: nn.Module) -> bool:
    return _linear_base(module) is not None


def _kind_of(module: nn.Module) -> tuple[type, type[ConvertedLayer]] | None:
    """The class whose ``forward`` a mixin can stand in for, and that mixin."""
    base = _linear_base(module)
    return experts_layout(module) if base is None else (base, Float8Layer)


def mixin_for(module: nn.Module) -> type[ConvertedLayer] | None:
    """What ``convert`` mixes into the module's class, or None if it is no kind that it converts."""
    kind = _kind_of(module)
    return None if kind is None else kind[1]


def weights_of(module: nn.Module) -> dict[str, Any]:
    """The weights whose matmuls ``convert`` would change."""
    mixin = mixin_for(module)
    return {} if mixin is None else mixin._weights_of(module)


def _candidates(model: nn.Module) -> dict[str, nn.Module]:
    return {name: m for name, m in model.named_modules(remove_duplicate=False) if mixin_for(m)}


def skipped_modules(model: nn.Module, skip: Skip) -> set[nn.Module]:
    """A pattern matches any run of a name's dotted parts, and so everything beneath a module."""
    if callable(skip) and not isinstance(skip, nn.Module):
        return {module for name, module in _candidates(model).items() if skip(name, module)}
    modules = dict(model.named_modules(remove_duplicate=False))
    index = NameIndex(modules)
    patterns: Any = skip if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    return {
        modules[name]
        for pattern in patterns
        for name in index.require(pattern, "convert", "skip", "module")
    }


def recipe_rules(operation: str, recipe: Recipes) -> dict[str, str | None]:
    """The name of each pattern's recipe. One recipe for the whole model has the pattern ``*``."""
    if not isinstance(recipe, Mapping):
        return {"*": recipe_name(operation, recipe)}
    if not recipe:
        raise ValueError(f"{operation}: the mapping of recipes is empty.")
    return {
        pattern: None if each is None else recipe_name(operation, each)
        for pattern, each in recipe.items()
    }


def assigned_recipes(model: nn.Module, recipe: Recipes) -> dict[nn.Module, str | None]:
    """The recipe of the first pattern that matches each layer."""
    layers, rules = _candidates(model), recipe_rules("convert", recipe)
    if not isinstance(recipe, Mapping):
        return dict.fromkeys(layers.values(), rules["*"])
    index = NameIndex(layers)
    deciding: dict[nn.Module, str] = {}
    for pattern in rules:
        names = index.require(pattern, "convert", "recipe", "layer that can be converted")
        earlier = {deciding.setdefault(layers[name], pattern): name for name in names}
        if all(rules[other] != rules[pattern] for other in earlier):
            other, name = earlier.popitem()
            raise ValueError(
                f"convert: the recipe pattern {pattern!r} has no effect, because {other!r} comes "
                f"first and takes {name!r}. Put narrow patterns first."
            )
    return {layer: rules[pattern] for layer, pattern in deciding.items()}


def obstacles(model: nn.Module) -> dict[nn.Module, str]:
    """For each module that has a weight matrix and cannot be converted, the reason."""
    found = {module: _obstacle(module) for module in model.modules()}
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            found[module.out_proj] = "nn.MultiheadAttention uses its weight without calling it"
        for name in getattr(mixin_for(module), "_weight_names", ()):
            if child := name.rpartition(".")[0]:  # it only holds its parent's weights
                found[module.get_submodule(child)] = None
    return {module: reason for module, reason in found.items() if reason}


def _obstacle(module: nn.Module) -> str | None:
    kind, name = _kind_of(module), type(module).__name__
    if isinstance(module, ConvertedLayer):
        return None
    if kind is None:
        tensors = (p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
        passive = nn.Embedding | nn.EmbeddingBag | parametrize.ParametrizationList
        multiplies = not isinstance(module, passive) and any(p.ndim > 1 for p in tensors)
        return f"a {name} is not a linear layer" if multiplies else None
    if type(module).forward is not vars(kind[0])["forward"] or not runs_class_forward(module):
        return f"this {name} has a forward of its own"
    if parametrize.is_parametrized(module):
        return "it is parametrized"
    return next(filter(None, map(_weight_obstacle, weights_of(module).values())), None)


def _weight_obstacle(weight: Any) -> str | None:
    if nn.parameter.is_lazy(weight):
        return "it is lazy; run the model once first"
    with torch.no_grad():
        kind = type(local_part(weight))
    if hasattr(kind, "__tensor_flatten__"):
        return f"its weight is a {kind.__name__}"
    return None if weight.dtype in DTYPES else f"its weight is {weight.dtype}"
