"""Tells the code that builds a model from the code that looks at one.

Initialisers skip tensors that look meta, so the first must see the device that an eager build
would show. The second must see ``meta``. Only the call stack tells them apart.
"""

from __future__ import annotations

import threading
from types import FrameType

from torch import nn


class _Thread(threading.local):
    # The frame whose `with` statement opened the innermost context. Its callers are not asked.
    opener: FrameType | None = None


thread = _Thread()


def module_name(frame: FrameType) -> str:
    name: str = frame.f_globals.get("__name__", "")
    return name


def is_model_code(caller: FrameType) -> bool:
    """True for torch's own code, and for whatever a method of an ``nn.Module`` runs."""
    if module_name(caller).startswith("torch."):
        return True
    frame: FrameType | None = caller
    while frame is not None and frame is not thread.opener:
        if _is_module_method(frame):
            return True
        frame = frame.f_back
    return False


def _is_module_method(frame: FrameType) -> bool:
    code = frame.f_code
    if not code.co_argcount:
        return False
    first = code.co_varnames[0]
    if first not in ("self", "cls") and code.co_name != "__init__":
        return False
    owner = frame.f_locals.get(first)
    kind = owner if isinstance(owner, type) else type(owner)
    # A property such as transformers' `model.device` answers for whoever reads it.
    return issubclass(kind, nn.Module) and not isinstance(getattr(kind, code.co_name, 0), property)
