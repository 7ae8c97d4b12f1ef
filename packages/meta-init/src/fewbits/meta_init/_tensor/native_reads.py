"""Stops native code that would take a deferred tensor's storage, whose address is null."""

from __future__ import annotations

import linecache
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .. import _context
from .._graph.memory import BareKernels
from .._record.callers import module_name
from .base import DeferredTensor, cell_of

_BASE: Any = torch._C.TensorBase
_COMPOSITE: Any = torch._C.DispatchKey.CompositeImplicitAutograd
_CAN_TAKE_DATA: Any = torch.ops.aten._has_compatible_shallow_copy_type.default
_SET_WITH_OFFSET: Any = torch.ops.aten.set_.source_Tensor_storage_offset


def layout_for(caller: FrameType) -> torch.layout:
    """TorchScript's writer asks a tensor for nothing but its layout before it copies the bytes."""
    code = caller.f_code
    if module_name(caller).startswith("torch.jit."):
        is_saving = "save" in code.co_name or "package" in code.co_name
    else:  # a ScriptFunction's save() is native, so the caller is the user's own line
        line = (
            linecache.getline(code.co_filename, caller.f_lineno) if "save" in code.co_names else ""
        )
        is_saving = ".save(" in line
    if is_saving:
        raise RuntimeError(
            "Saving TorchScript needs the memory of a tensor that init_meta_context deferred. "
            "Call materialize_module on its module, and then script or trace it."
        )
    return torch.strided


def _is_handed_over(target: Tensor, source: Tensor) -> bool:
    return isinstance(source, DeferredTensor) and bool(cell_of(source)) and not cell_of(target)


def _can_take_data(target: Tensor, source: Tensor) -> Any:
    """``target.data = source`` asks this, and then takes whichever storage the source has."""
    # In a context, our own ``data`` setter has dealt with it.
    may_crash = not isinstance(target, DeferredTensor) and not _context.is_open()
    if may_crash and _is_handed_over(target, source):
        with BareKernels():
            _BASE.data.__set__(source, _context.real_value(source, shared=True))
    with torch._C.DisableTorchFunction():
        return _CAN_TAKE_DATA._op_dk(_COMPOSITE, target, source)


def _set_with_offset(target: Tensor, source: Tensor, *layout: Any) -> Any:
    if _is_handed_over(target, source):
        with BareKernels():
            source = _context.real_value(source, shared=True)
    with torch._C.DisableTorchFunction():
        return _SET_WITH_OFFSET._op_dk(_COMPOSITE, target, source, *layout)


def guard_handovers() -> torch.library.Library:
    """Watches the two ops that give one tensor's storage to another, while the result is kept.

    torch decomposes both before ``__torch_dispatch__``. Plain tensors do not have this key.
    """
    library = torch.library.Library("aten", "IMPL")
    library.impl(_CAN_TAKE_DATA, _can_take_data, "PythonTLSSnapshot")
    library.impl(_SET_WITH_OFFSET, _set_with_offset, "PythonTLSSnapshot")
    return library
