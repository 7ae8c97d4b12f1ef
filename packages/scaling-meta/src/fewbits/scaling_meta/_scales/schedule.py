"""Updates a table of scales or a clock once, when the outermost backward pass ends.

Forward passes change no state, so a checkpointed recomputation sees the scales of the original.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable

from .. import _internals
from .meta import ScaleTable
from .noise import NoiseClock

# Only the autograd engine holds a queued update, so the entry goes even if the pass fails.
_queued: weakref.WeakValueDictionary[int, Callable[[], None]] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def update_after_backward(table: ScaleTable | NoiseClock) -> None:
    if not _internals.is_in_backward():  # a traced backward graph that is run by hand
        return table.update()

    def update() -> None:
        del _queued[id(table)]
        table.update()

    with _lock:
        if id(table) not in _queued:
            _queued[id(table)] = update
            _internals.call_after_backward(update)
