"""Keeps C++ code from reading a wrapper subclass's storage, whose data pointer is null."""

from __future__ import annotations

import functools
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from .. import _internals

Wrapper = TypeVar("Wrapper", bound=Tensor)

NO_MEMORY = (
    "A quantized tensor has no memory that holds its values. Use dequantize() or "
    "dequantize_model() for plain values, and fewbits.fp_quant.save or torch.save to store it."
)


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

    torch decomposes them before ``__torch_dispatch__`` is asked. The libraries must be kept alive.
    """
    key = _internals.SPARE_DISPATCH_KEY
    fallback, ops = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(torch.library.fallthrough_kernel, key)
    ops.impl("_has_compatible_shallow_copy_type", _refuse_data, key)
    ops.impl("set_.source_Tensor_storage_offset", _refuse_set, key)
    return fallback, ops


def make_wrapper(cls: type[Wrapper], *layout: Any, **options: Any) -> Wrapper:
    """A wrapper subclass whose storage refuses to give a writable pointer.

    Constant pointers stay allowed, since the profiler records them. TorchScript's writers follow
    one, but first ask for the layout or the strides, so those queries go to ``__torch_dispatch__``.
    """
    _guard()
    queries = {"dispatch_layout": True, "dispatch_sizes_strides_policy": "strides"}
    wrapper: Wrapper = _internals.make_wrapper_subclass(cls, *layout, **queries, **options)
    _internals.forbid_mutable_data_ptr(wrapper)
    return wrapper
