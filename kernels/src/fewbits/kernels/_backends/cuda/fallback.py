"""Runs an op on the reference back end when one of its kernels does not compile."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import ParamSpec

from .. import reference as _reference
from ..forced import forced_backend
from .compiler import CompileError

_Arguments = ParamSpec("_Arguments")
_has_warned = False


def _warn_once(error: CompileError) -> None:
    global _has_warned
    if not _has_warned:
        warnings.warn(
            "fewbits is using its slow reference back end for each CUDA kernel that does not "
            f"compile. Under backend('cuda') this is an error. The first one:\n{error}",
            stacklevel=2,
        )
        _has_warned = True


def with_fallback(op: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """The reference overwrites all outputs, so an op that updates its input must launch once."""
    reference = getattr(_reference, op.__name__)

    @functools.wraps(op)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        try:
            return op(*args, **kwargs)
        except CompileError as error:
            if forced_backend.get() is not None:
                raise
            _warn_once(error)
        reference(*args, **kwargs)

    return run
