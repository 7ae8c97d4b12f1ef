"""Tells the code that builds a model from the code that looks at one.

Initialisers skip tensors that look meta, so model code must see the device of an eager build.
Other code must see ``meta``. Only the call stack tells them apart.
"""

from __future__ import annotations

import sys
import threading
from types import FrameType

from torch import nn

from .._internals import IMPORTLIB_FRAME


class _Thread(threading.local):
    # The frame whose ``with`` statement opened the innermost context. Its callers are not asked.
    opener: FrameType | None = None


thread = _Thread()


def module_name(frame: FrameType) -> str:
    name: str = frame.f_globals.get("__name__", "")
    return name


def is_model_code(caller: FrameType) -> bool:
    """True for torch's own code, and for whatever a method of an ``nn.Module`` runs."""
    return module_name(caller).startswith("torch.") or any(map(_is_module_method, _stack(caller)))


def is_importing() -> bool:
    """Whether this is the top level of a lazy import, whose constants outlive the context."""
    frames = _stack(sys._getframe(1))
    for depth, frame in enumerate(frames):
        if frame.f_code.co_name == IMPORTLIB_FRAME:
            return not any(map(_is_module_method, frames[:depth]))
    return False


def _stack(innermost: FrameType) -> list[FrameType]:
    frames, opener = [], thread.opener
    frame: FrameType | None = innermost
    while frame is not None and frame is not opener:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _is_module_method(frame: FrameType) -> bool:
    code = frame.f_code
    if not code.co_argcount:
        return False
    first = code.co_varnames[0]
    if first not in ("self", "cls") and code.co_name != "__init__":
        return False
    owner = frame.f_locals.get(first)
    kind = owner if isinstance(owner, type) else type(owner)
    # A property such as transformers' ``model.device`` answers for whoever reads it.
    return issubclass(kind, nn.Module) and not isinstance(getattr(kind, code.co_name, 0), property)
