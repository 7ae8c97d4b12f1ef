"""The recorder of the context that is open in this thread, if there is one."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from torch import Tensor

from .._graph.placeholders import value_of
from .._internals import BareKernels, disable_dispatch_modes
from .recorder import Recorder


class _Active(threading.local):
    recorder: Recorder | None = None


active = _Active()


def is_open() -> bool:
    return active.recorder is not None


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Inside, it is as if no context were open."""
    recorder, active.recorder = active.recorder, None
    try:
        if recorder is not None:
            recorder.settle()
        with disable_dispatch_modes():
            yield
    finally:
        active.recorder = recorder


def real_value(tensor: Tensor, *, shared: bool = False) -> Tensor:
    """``value_of``, with the open context's cache. The result is always a new tensor object."""
    with BareKernels():
        value = value_of(tensor, active.recorder.recent if active.recorder else None, shared=shared)
        return tensor.detach() if value is tensor else value
