"""Which modules are converted, and why the others are not."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from fewbits.kernels._shared.hooked_forward import runs_class_forward
from fewbits.kernels._shared.patterns import NameIndex
from fewbits.kernels._shared.protocol import local_part

from .._linear.layer import DTYPES, Float8Layer, is_conv1d


def _linear_base(module: nn.Module) -> type | None:
    return next((k for k in type(module).__mro__ if k is nn.Linear or is_conv1d(k)), None)


def is_linear(module: nn.Module) -> bool:
    return _linear_base(module) is not None


def skipped_modules(model: nn.Module, skip: str | Iterable[str]) -> set[nn.Module]:
    """A pattern matches any run of a name's dotted parts, and so everything beneath a module."""
    modules = dict(model.named_modules(remove_duplicate=False))
    index = NameIndex(modules)
    return {
        modules[name]
        for pattern in ([skip] if isinstance(skip, str) else skip)
        for name in index.require(pattern, "convert", "skip", "module")
    }


def obstacles(model: nn.Module) -> dict[nn.Module, str]:
    """For each module that has a weight matrix and cannot be converted, the reason."""
    found = {module: _obstacle(module) for module in model.modules()}
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            found[module.out_proj] = "nn.MultiheadAttention uses its weight without calling it"
    return {module: reason for module, reason in found.items() if reason}


def _obstacle(module: nn.Module) -> str | None:
    base, name = _linear_base(module), type(module).__name__
    if isinstance(module, Float8Layer):
        return None
    if base is None:
        tensors = (p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
        passive = nn.Embedding | nn.EmbeddingBag | parametrize.ParametrizationList
        multiplies = not isinstance(module, passive) and any(p.ndim > 1 for p in tensors)
        return f"a {name} is not a linear layer" if multiplies else None
    if type(module).forward is not vars(base)["forward"] or not runs_class_forward(module):
        return f"this {name} has a forward of its own"
    if parametrize.is_parametrized(module):
        return "it is parametrized"
    weight: Any = module.weight
    if nn.parameter.is_lazy(weight):
        return "it is lazy; run the model once first"
    with torch.no_grad():
        kind = type(local_part(weight))
    if hasattr(kind, "__tensor_flatten__"):
        return f"its weight is a {kind.__name__}"
    return None if weight.dtype in DTYPES else f"its weight is {weight.dtype}"
