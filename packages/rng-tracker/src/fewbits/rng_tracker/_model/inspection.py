"""Finds what in a model would make its masks depend on the layout."""

from __future__ import annotations

import functools
import inspect
import re
from typing import Any

from torch import nn

from .._keyed.shards import is_dtensor

_RATE = re.compile(r"drop|stochastic_depth", re.IGNORECASE)
_FUNCTIONAL = re.compile(
    r"\b(?:F|functional|torch)\.\w*dropout\w*\(|\bdropout_p\s*=(?!\s*0\.?0*\b)"
)
_BORROWED_RATE = re.compile(r"self\.(\w+)\.p\b")


@functools.cache
def _source(kind: type) -> str:
    """The code of a class and its bases, leaving out torch's own, which is known."""
    parts = []
    for base in kind.__mro__:
        if not base.__module__.startswith("torch.") and "forward" in vars(base):
            for member in vars(base).values():
                if inspect.isfunction(member):
                    try:
                        parts.append(inspect.getsource(member))
                    except (OSError, TypeError):  # Typed at a prompt, or generated.
                        continue
    return "\n".join(parts)


def unreachable_dropout(module: nn.Module) -> str | None:
    """Why this module may drop elements other than by calling an nn.Dropout."""
    kind: type = type(module)
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return f"is a {kind.__name__}" if module.p else None
    rates = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, float | int)
        and not isinstance(value, bool)
        and (_RATE.search(name) or (name in ("p", "prob", "rate") and _RATE.search(kind.__name__)))
    }
    for name, rate in rates.items():
        if 0 < rate <= 1:
            return f"keeps a rate of its own ({name}={rate})"
    for name in _BORROWED_RATE.findall(_source(kind)):
        child = getattr(module, name, None)
        if isinstance(child, nn.Dropout) and child.p:
            return f"reads {name}.p, as fused attention does"
    if not rates and _FUNCTIONAL.search(_source(kind)):
        return "calls a dropout function"
    return None


def is_marked_shard(tensor: Any) -> bool:
    """Megatron and nanotron mark the plain tensors that are parts of a larger one."""
    marks = getattr(tensor, "tensor_model_parallel", False), getattr(tensor, "is_sharded", False)
    return any(mark is True for mark in marks) and not is_dtensor(tensor)


def is_tensor_parallel(module: nn.Module, under_fsdp: bool = False) -> bool:
    under_fsdp = under_fsdp or hasattr(module, "_get_fsdp_state")
    parameter: Any
    for parameter in module.parameters(recurse=False):
        if is_marked_shard(parameter):
            return True
        if is_dtensor(parameter):
            mesh = parameter.device_mesh
            names = mesh.mesh_dim_names or [""] * mesh.ndim
            axes = [axis for axis, how in enumerate(parameter.placements) if not how.is_replicate()]
            # FSDP2 shards along the first of them, and computes on whole tensors.
            if under_fsdp and axes and names[axes[0]] != "tp":
                axes = axes[1:]
            if any(mesh.size(axis) > 1 for axis in axes):
                return True
    return any(is_tensor_parallel(child, under_fsdp) for child in module.children())
