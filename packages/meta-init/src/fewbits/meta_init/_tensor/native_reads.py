"""Keeps native code from reading a deferred tensor's storage, whose address is null."""

from __future__ import annotations

import dis
import os
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .._graph.placeholders import cell_of
from .._internals import (
    CAN_SHALLOW_COPY,
    FLATBUFFER_WRITERS,
    BareKernels,
    DisableTorchFunction,
    TensorBase,
    call_kernel,
)
from .._record.callers import module_name
from .._record.session import is_open, real_value
from .base import DeferredBase

_SET_WITH_OFFSET: Any = torch.ops.aten.set_.source_Tensor_storage_offset
_SAVE_METHODS = frozenset({"save", "save_to_buffer"})
_lock = threading.Lock()
_libraries: list[torch.library.Library] = []  # torch removes the kernels of a library that is freed


def layout_for(caller: FrameType) -> torch.layout:
    """TorchScript's zip writer asks a tensor only for its layout before it copies the bytes."""
    if _is_saving(caller):
        raise RuntimeError(
            "Saving TorchScript needs the memory of a tensor that init_meta_context deferred. "
            "Call materialize_module on its module, and then script or trace it."
        )
    return torch.strided


def _is_saving(caller: FrameType) -> bool:
    code = caller.f_code
    if module_name(caller).startswith("torch.jit."):
        return "save" in code.co_name or "package" in code.co_name
    # A ScriptFunction's save() is native, so the caller is the line of user code that calls it.
    if _SAVE_METHODS.isdisjoint(code.co_names):
        return False
    line = [range(start, end) for start, end, at in code.co_lines() if at == caller.f_lineno]
    return any(
        step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _SAVE_METHODS
        for step in dis.get_instructions(code)
        if any(step.offset in offsets for offsets in line)
    )


def _checked_writer(write: Callable[..., Any]) -> Callable[..., Any]:
    """The flatbuffer writer calls no hook at all, so the zip writer makes a dry run first."""

    def checked(module: Any, *args: Any, **kwargs: Any) -> Any:
        module.save(os.devnull)
        return write(module, *args, **kwargs)

    return checked


def _is_deferred_into_real(target: Tensor, source: Tensor) -> bool:
    return isinstance(source, DeferredBase) and bool(cell_of(source)) and not cell_of(target)


def _can_shallow_copy(target: Tensor, source: Tensor) -> Any:
    """``target.data = source`` asks this, and then takes whichever storage the source has."""
    # In a context, our own ``data`` setter has dealt with it.
    may_crash = not isinstance(target, DeferredBase) and not is_open()
    if may_crash and _is_deferred_into_real(target, source):
        with BareKernels():
            TensorBase.data.__set__(source, real_value(source, shared=True))
    with DisableTorchFunction():
        return call_kernel(CAN_SHALLOW_COPY, "CompositeImplicitAutograd", target, source)


def _set_with_offset(target: Tensor, source: Tensor, *layout: Any) -> Any:
    if _is_deferred_into_real(target, source):
        source = real_value(source, shared=True)
    with DisableTorchFunction():
        return call_kernel(_SET_WITH_OFFSET, "CompositeImplicitAutograd", target, source, *layout)


def install_guards() -> None:
    """Once for each process, and never undone, since deferred tensors outlive their context."""
    with _lock:
        if _libraries:
            return
        # These two ops give one tensor's storage to another, and torch decomposes both before
        # ``__torch_dispatch__``. Plain tensors do not have this dispatch key.
        _libraries.append(library := torch.library.Library("aten", "IMPL"))
        library.impl(CAN_SHALLOW_COPY, _can_shallow_copy, "PythonTLSSnapshot")
        library.impl(_SET_WITH_OFFSET, _set_with_offset, "PythonTLSSnapshot")
        for owner, name in FLATBUFFER_WRITERS:
            if hasattr(owner, name):  # TorchScript is deprecated
                setattr(owner, name, _checked_writer(getattr(owner, name)))
