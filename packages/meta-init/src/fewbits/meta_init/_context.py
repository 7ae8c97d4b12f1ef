"""init_meta_context, and the two torch modes that it enters."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._internals import BareKernels, DisableTorchFunctionSubclass, DispatchMode, Op
from ._lightning import extend_trainers
from ._record import callers
from ._record.recorder import Recorder
from ._record.session import active, is_open
from ._rng.reservations import settle_saved_state
from ._tensor.deferred import as_deferred, overrides_functions, replaced_constructors
from ._tensor.dispatch import dispatch
from ._tensor.eager_paths import call_as_eager
from ._tensor.native_reads import install_guards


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
        if active.recorder is None:
            install_guards()
            stack.callback(extend_trainers)
            recorder = active.recorder = Recorder(as_deferred, in_context=True)
            stack.callback(recorder.settle)
            stack.callback(setattr, active, "recorder", None)
            stack.enter_context(replaced_constructors())
            stack.enter_context(_EagerPathsMode())
            stack.enter_context(_RecordingMode(recorder))
        yield


class _EagerPathsMode(TorchFunctionMode):
    """Under a dispatch mode, torch takes its paths for subclasses even on real tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_open():
            return func(*args, **kwargs or {})
        for arg in args:
            if type(arg) is Tensor:  # a real one, perhaps from get_rng_state()
                with BareKernels():
                    settle_saved_state(arg)
        if any(map(overrides_functions, types)):
            return call_as_eager(func, args, kwargs or {}, as_deferred)
        with DisableTorchFunctionSubclass():  # or DeferredTensor would do it all again
            return call_as_eager(func, args, kwargs or {}, as_deferred)


class _RecordingMode(DispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(self._recorder, self, func, args, kwargs or {})
