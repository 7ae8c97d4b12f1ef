"""Keeps C++ code from following a wrapper's storage, which torch puts at address 0."""

from __future__ import annotations

import functools
import linecache
import sys
from types import FrameType
from typing import Any, NoReturn, TypeVar

import torch
from torch import _C, Tensor

from .callers import module_of

Wrapper = TypeVar("Wrapper", bound=Tensor)

NO_MEMORY = (
    "A quantized tensor has no memory that holds its values. Use dequantize() or "
    "dequantize_model() for plain values, and fewbits.fp_quant.save or torch.save to store it."
)
# torch leaves this key unused. Only our wrappers carry it, so its kernels affect no other tensor.
_KEY = "TESTING_ONLY_GenericWrapper"


def no_memory(operation: str) -> RuntimeError:
    return RuntimeError(f"{operation}: {NO_MEMORY}")


def _refuse_data(target: Tensor, source: Tensor) -> NoReturn:
    raise RuntimeError(
        "Assigning to .data: a plain tensor cannot become a quantized one. Assign the result "
        "of dequantize(), or set layer.weight = nn.Parameter(quantized, requires_grad=False)."
    )


def _refuse_set(*_: Any, **__: Any) -> NoReturn:
    raise no_memory("set_")


@functools.cache
def _guard() -> tuple[Any, Any]:
    """Catches the two ops that would give a wrapper's storage to a plain tensor.

    torch decomposes them before ``__torch_dispatch__`` is asked. The library must be kept alive.
    """
    fallback, ops = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(torch.library.fallthrough_kernel, _KEY)
    ops.impl("_has_compatible_shallow_copy_type", _refuse_data, _KEY)
    ops.impl("set_.source_Tensor_storage_offset", _refuse_set, _KEY)
    return _C.DispatchKeySet(_C._dispatch_key_parse(_KEY)), (fallback, ops)


def unguarded() -> Any:
    """A context in which torch decides alone whether ``.data`` may be assigned."""
    return _C._ExcludeDispatchKeyGuard(_guard()[0])


def make_wrapper(cls: type[Wrapper], *layout: Any, **options: Any) -> Wrapper:
    """A wrapper subclass whose storage refuses to give a writable pointer.

    Constant pointers stay allowed, since the profiler records them. TorchScript's writer follows
    one, but asks for the layout first.
    """
    wrapper: Wrapper = Tensor._make_wrapper_subclass(  # type: ignore[misc]
        cls, *layout, dispatch_layout=True, _extra_dispatch_keys=_guard()[0], **options
    )
    _C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def _is_saving_torchscript(frame: FrameType) -> bool:
    code = frame.f_code
    if module_of(frame).startswith("torch.jit."):
        return "save" in code.co_name or "package" in code.co_name
    # A ScriptFunction's own save has no frame, so only the line that calls it gives it away.
    return "save" in code.co_names and ".save(" in linecache.getline(
        code.co_filename, frame.f_lineno
    )


def layout_unless_saving() -> torch.layout:
    """For ``__torch_dispatch__``, when C++ asks."""
    if _is_saving_torchscript(sys._getframe(2)):
        raise no_memory("torch.jit.save")
    return torch.strided
