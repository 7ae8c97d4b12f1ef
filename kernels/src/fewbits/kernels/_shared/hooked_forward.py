"""Hooks of accelerate and diffusers keep a bound ``forward``, which ignores a change of class."""

from __future__ import annotations

import functools
import types
from typing import Any

from torch import nn

_HOOK_LIBRARIES = "accelerate.", "diffusers."


def _kept_forwards(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where a call may find its next function, in place of the class's."""
    own = vars(module)
    places = [(own, "forward"), (own, "_old_forward")]
    for link in getattr(own.get("_diffusers_hook"), "_fn_refs", ()):
        places += [(vars(link), "forward"), (vars(link), "original_forward")]
    return [(holder, name) for holder, name in places if holder.get(name) is not None]


def _is_class_forward(module: nn.Module, function: Any) -> bool:
    return bool(function == types.MethodType(type(module).forward, module))


def _is_hook(function: Any) -> bool:
    inner = function.func if isinstance(function, functools.partial) else None
    return str(getattr(inner, "__module__", "")).startswith(_HOOK_LIBRARIES)


def runs_class_forward(module: nn.Module) -> bool:
    kept = (holder[name] for holder, name in _kept_forwards(module))
    return all(_is_hook(function) or _is_class_forward(module, function) for function in kept)


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """The hooks stay, and call the new class's ``forward``."""
    # Any other wrapper that came after the first change keeps the method in an attribute too.
    places = [*_kept_forwards(module), *((vars(module), name) for name in vars(module))]
    for holder, name in places:
        if isinstance(holder[name], types.MethodType) and _is_class_forward(module, holder[name]):
            holder[name] = types.MethodType(kind.forward, module)
    module.__class__ = kind
