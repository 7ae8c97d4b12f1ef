"""init_meta_context, and the two routes by which an op reaches the recorder."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ._graph.memory import BareKernels
from ._record import callers
from ._record.operators import Kwargs, Op, facts_of, tensors_in
from ._record.recorder import Recorder
from ._rng.reservations import settle_saved_state
from ._tensor import deferred, eager_paths, native_reads
from ._tensor.base import DeferredTensor, cell_of, has_own_dispatch

_COMPOSITE: Any = torch._C.DispatchKey.CompositeImplicitAutograd
_LAYOUT = torch.ops.prim.layout.default


class _Thread(threading.local):
    recorder: Recorder | None = None


_thread = _Thread()


def is_open() -> bool:
    return _thread.recorder is not None


def init_meta_context() -> contextlib.AbstractContextManager[None]:
    """Inside, new tensors take no memory: what is done to them is recorded, to be run later.

    They report the ``meta`` device, except to torch and to the methods of modules, which see what
    they would see in an eager build. On any exit, random generators are where such a build would
    have left them. The context can be nested and entered again, and affects only its own thread.
    """
    return _Context()


class _Context(contextlib.ContextDecorator, contextlib.AbstractContextManager[None]):
    def __init__(self) -> None:
        self._entries: dict[int, list[contextlib.AbstractContextManager[None]]] = {}

    def __enter__(self) -> None:
        entry = _recording(sys._getframe(1))
        entry.__enter__()
        self._entries.setdefault(threading.get_ident(), []).append(entry)

    def __exit__(self, *error: Any) -> None:
        self._entries[threading.get_ident()].pop().__exit__(None, None, None)


@contextlib.contextmanager
def _recording(opener: FrameType) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, callers.thread, "opener", callers.thread.opener)
        callers.thread.opener = opener
        if _thread.recorder is None:
            recorder = _thread.recorder = Recorder(in_context=True)
            stack.callback(recorder.settle)
            stack.callback(setattr, _thread, "recorder", None)
            stack.enter_context(deferred.replaced_constructors())
            stack.enter_context(_EagerRoutes())
            stack.enter_context(_RecordingMode(recorder))
        yield


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Inside, it is as if no context were open."""
    recorder, _thread.recorder = _thread.recorder, None
    try:
        if recorder is not None:
            recorder.settle()
        with _disable_current_modes():
            yield
    finally:
        _thread.recorder = recorder


class _EagerRoutes(TorchFunctionMode):
    """While a dispatch mode is active, torch counts even real tensors as observed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_open():
            return func(*args, **kwargs or {})
        for arg in args:
            if type(arg) is Tensor:  # a real one, perhaps from get_rng_state()
                with BareKernels():
                    settle_saved_state(arg)
        if any(map(deferred.overrides_functions, types)):
            return eager_paths.call_as_eager(func, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():  # or DeferredTensor would do it all again
            return eager_paths.call_as_eager(func, args, kwargs or {})


# torch saves process-wide flags on a mode's own stacks. If threads did not share those stacks, the
# last to leave could restore a flag that says that a mode is active, for good.
_FLAG_STACKS = vars(TorchDispatchMode())


class _RecordingMode(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        vars(self).update(_FLAG_STACKS)
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes a second

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(self._recorder, self, func, args, kwargs or {})


def dispatch_outside(func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """An op on a deferred tensor that no context caught: a later cast, say."""
    recorder = Recorder(in_context=False)
    try:
        return _dispatch(recorder, contextlib.nullcontext(), func, args, kwargs or {})
    finally:
        recorder.settle()


def _dispatch(recorder: Recorder, mode: Any, op: Op, args: Any, kwargs: Kwargs) -> Any:
    if op is _LAYOUT and isinstance(args[0], DeferredTensor):
        return native_reads.layout_for(sys._getframe(2))
    tensors = list(tensors_in((args, kwargs)))
    if any(has_own_dispatch(type(tensor)) for tensor in tensors):
        return NotImplemented  # DTensor and its like first unwrap themselves, and come back
    if facts_of(op).is_composite:  # these arrive whole under inference_mode
        with mode, torch._C.DisableTorchFunction():
            return op._op_dk(_COMPOSITE, *args, **kwargs)
    with BareKernels():
        return recorder.record(op, args, kwargs, tensors)


def real_value(tensor: Tensor, *, shared: bool = False) -> Tensor:
    """Computes a tensor now, to be read at once or, if ``shared``, to be its memory from now on."""
    if cell_of(tensor) is None:
        return tensor.detach()
    recorder = _thread.recorder or Recorder(in_context=False)
    return recorder.shared_value(tensor) if shared else recorder.value(tensor)
