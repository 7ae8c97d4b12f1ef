"""The private names of torch that the kernels use. tests/test_internals.py checks each of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import _C
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad, profiler

# The OpenMP runtime that torch uses is among this library's dependencies.
TORCH_LIBRARY = _C.__file__


def is_intercepted() -> bool:
    """Whether a dispatch mode, a transform, a tracer, autocast or the profiler must see each op."""
    return (
        _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
        or _is_any_autocast_enabled()
        or profiler._is_profiler_enabled
    )


def is_transformed() -> bool:
    """Whether torch.func or forward-mode autograd needs the derivative of an op called now."""
    if torch.compiler.is_compiling():
        return False
    active = forward_ad._current_level >= 0 or _are_functorch_transforms_active()
    # Below autograd, as in a subclass's __torch_dispatch__, the calling op has the derivative.
    autograd = _C.DispatchKey.AutogradFunctionality
    return active and not _C._dispatch_tls_is_dispatch_key_excluded(autograd)


def same_forms_as(tensors: tuple[torch.Tensor, ...]) -> Callable[..., bool]:
    """A native test that as many others have these ones' dtypes, devices, shapes and strides.

    It keeps none of them alive. It may say no though they do, as when one is given twice.
    """
    native: Any = _C
    guards = native._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    check: Callable[..., bool] = guards.check
    return check


assert_on_device = torch._assert_async
# Its public successor, F.scaled_mm, exists only from torch 2.10.
scaled_mm = torch._scaled_mm


def current_cuda_stream(index: int) -> int:
    """The stream's handle. ``torch.cuda.current_stream`` would take as long as a kernel launch."""
    return _C._cuda_getCurrentRawStream(index)


def native_objects_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses of the C++ objects behind a tensor and its storage, only for prefetching."""
    return tensor._cdata, tensor.untyped_storage()._cdata
