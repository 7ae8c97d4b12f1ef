"""Runs an op on the reference back end when one of its kernels does not compile."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .. import reference as _reference
from ..forced import forced_backend
from .compiler import CompileError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_has_warned = False


def _warn_or_raise(error: CompileError) -> None:
    global _has_warned
    if forced_backend.get() is not None:
        raise error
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
            _warn_or_raise(error)
        reference(*args, **kwargs)

    return run


def unless_refused(
    shortcut: Callable[_Arguments, _Result | None],
) -> Callable[_Arguments, _Result | None]:
    """For a function that returns None where its caller must take another way."""

    @functools.wraps(shortcut)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        try:
            return shortcut(*args, **kwargs)
        except CompileError as error:
            _warn_or_raise(error)
            return None

    return run
