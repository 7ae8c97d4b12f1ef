"""Answers that a quantized tensor gives only to one function of torch or of a framework.

Where a library has no hook for tensor subclasses, it calls ordinary methods on them. Anyone else
who calls those must get the ordinary result, and only the call stack tells the two apart.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch

Handler = TypeVar("Handler", bound=Callable[..., Any])
# For each function of a tensor, by the caller's name: a handler for each end of a module's name.
_ANSWERS: dict[Any, dict[str, dict[str, Callable[..., Any]]]] = {}
GET_SHAPE, GET_DTYPE = (getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype"))
# Functions that every model asks for. Only the nearest frames are searched for their callers.
_COMMON = {GET_SHAPE, GET_DTYPE, torch.Tensor.numel}
_NEAREST = 6


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def variables_of(module: str, caller: str) -> Any:
    """The local variables of ``caller`` if it is running, or None."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == caller and module_of(frame).endswith(module):
            return frame.f_locals
        frame = frame.f_back
    return None


def answers(function: Any, module: str, caller: str) -> Callable[[Handler], Handler]:
    """While ``caller`` runs, the handler gets its variables and then the function's arguments.

    It returns NotImplemented to leave the call to the tensor.
    """

    def register(handler: Handler) -> Handler:
        _ANSWERS.setdefault(function, {}).setdefault(caller, {})[module] = handler
        return handler

    return register


def special_answer(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or (callers := _ANSWERS.get(func)) is None:
        return NotImplemented
    frame: FrameType | None = sys._getframe(2)
    depth = _NEAREST if func in _COMMON else sys.maxsize
    while frame is not None and depth:
        if frame.f_code.co_name in callers:
            for module, handler in callers[frame.f_code.co_name].items():
                if module_of(frame).endswith(module):
                    return handler(frame.f_locals, *args, **kwargs)
        frame, depth = frame.f_back, depth - 1
    return NotImplemented
