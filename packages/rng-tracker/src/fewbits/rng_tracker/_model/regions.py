"""Finds the modules and checkpointed regions around a call, from the call stack of its own thread.

torch tells a function neither that it is checkpointed nor which call a recomputation repeats. But
each region has an object that both passes share, so a log of dropout calls is stored on it.
There is no public route to that object: only this module reads torch's stack frames.
"""

from __future__ import annotations

import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import nn
from torch.autograd.function import BackwardCFunction

from .. import _internals

_LOG = "_fewbits_dropout_calls"
_TORCH_CHECKPOINT = vars(torch.utils.checkpoint)
# Where torch's two variants, Megatron and DeepSpeed keep the function that they will call again.
_RECOMPUTED = "recompute_fn", "run_function"
_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__


class CallLog:
    """Each module's calls in one region. Every recomputation repeats them from the first."""

    def __init__(self) -> None:
        self.calls: dict[str, list[Any]] = defaultdict(list)
        self._repeated: Counter[tuple[Hashable, str]] = Counter()

    def repeat(self, recomputation: Hashable, name: str) -> Any:
        """None once the calls have run out."""
        position, calls = self._repeated[recomputation, name], self.calls[name]
        self._repeated[recomputation, name] += 1
        return calls[position] if position < len(calls) else None


class Regions(NamedTuple):
    entered: list[CallLog]  # the regions that are in their forward pass
    recomputed: CallLog | None  # the one around them that is being recomputed, if it is known
    recomputation: Hashable


def enclosing_regions() -> Regions:
    entered: list[CallLog] = []
    for frame in _frames():
        if frame.f_code.co_name == "unpack_hook" and frame.f_globals is _TORCH_CHECKPOINT:
            variables = frame.f_locals
            log = getattr(variables.get("frame"), _LOG, None)
            return Regions(entered, log, variables.get("gid", _internals.backward_pass()))
        if (region := _region_entered_by(frame)) is not None:
            entered.append(vars(region).setdefault(_LOG, CallLog()))
    node = _internals.running_node()
    return Regions(entered, getattr(node, _LOG, None), _internals.backward_pass())


def _region_entered_by(frame: FrameType) -> object:
    code = frame.f_code
    if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
        # Reentrant, as torch's, Megatron's and DeepSpeed's. Another function's backward pass may
        # repeat the calls in any order, as that of reversible layers does.
        context = frame.f_locals.get(code.co_varnames[0])
        if isinstance(context, BackwardCFunction) and "Checkpoint" in type(context).__name__:
            return context
    elif frame.f_globals is _TORCH_CHECKPOINT and "gen" in code.co_varnames:
        steps = frame.f_locals.get("gen")
        if isinstance(steps, GeneratorType) and steps.gi_frame is not None:
            return steps.gi_frame.f_locals.get("new_frame")
    return None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        yield frame
        frame = frame.f_back


def _as_part_of(self: nn.Module, function: Callable[..., Any], /, *args: Any) -> Any:
    return function(*args)


def _is_module_call(frame: FrameType) -> bool:
    return frame.f_code is _internals.MODULE_CALL or frame.f_code is _as_part_of.__code__


def running_modules() -> Iterator[nn.Module]:
    """The modules whose calls this thread is in, from the innermost."""
    return (frame.f_locals["self"] for frame in _frames() if _is_module_call(frame))


def recompute_as_part_of(module: nn.Module, wrap: Callable[..., Any]) -> bool:
    """Has regions that began in the running module's own code recompute by ``wrap(function)``.

    Their recomputation calls no module, so no hook would run. False if one cannot be reached.
    """
    unreached = 0
    for frame in _frames():
        if _is_module_call(frame):
            break
        unreached += frame.f_code is _APPLY
        region = _region_entered_by(frame)
        for name in _RECOMPUTED:
            if (function := getattr(region, name, None)) is not None:
                unreached -= isinstance(region, BackwardCFunction)
                if getattr(function, "func", None) is not _as_part_of:
                    setattr(region, name, functools.partial(_as_part_of, module, wrap(function)))
    return not unreached
