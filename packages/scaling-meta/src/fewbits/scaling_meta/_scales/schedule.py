"""Runs a table's update once, when the outermost backward pass ends.

Forward passes change no state, so a checkpointed recomputation sees the scales of the original.
"""

from __future__ import annotations

import threading
import weakref

import torch

from .table import ScaleTable

# Only the autograd engine holds a queued update, so the entry goes even if the pass fails.
_queued: weakref.WeakValueDictionary[int, _Update] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class _Update:
    def __init__(self, table: ScaleTable) -> None:
        self._table = table

    def __call__(self) -> None:
        del _queued[id(self._table)]
        self._table.update()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def update_after_backward(table: ScaleTable) -> None:
    if not is_in_backward():  # a traced backward graph that is run by hand
        return table.update()
    with _lock:
        if id(table) not in _queued:
            _queued[id(table)] = update = _Update(table)
            torch.autograd.Variable._execution_engine.queue_callback(update)
