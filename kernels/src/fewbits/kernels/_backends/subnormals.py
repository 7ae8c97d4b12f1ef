"""Keeps subnormals on the reference back end, even after ``torch.set_flush_denormal(True)``."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from .cpu import extension
from .forced import forced_backend

_SMALLEST_NORMAL = sys.float_info.min


def keeping_subnormals(run: Callable[..., Any]) -> Callable[..., Any]:
    def shielded(*arguments: Any) -> Any:
        # torch has no getter, but the mode applies to Python's floats too.
        if _SMALLEST_NORMAL / 2 > 0 or not (
            forced_backend.get() == "reference" or isinstance(extension.load(), str)
        ):
            return run(*arguments)
        # torch's other threads may have inherited the mode, and only this one's can be changed.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        torch.set_flush_denormal(False)
        try:
            return run(*arguments)
        finally:
            torch.set_flush_denormal(True)
            torch.set_num_threads(threads)

    return shielded
