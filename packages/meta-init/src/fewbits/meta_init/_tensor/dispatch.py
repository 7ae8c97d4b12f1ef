"""The ``__torch_dispatch__`` that the context's mode and DeferredTensor share."""

from __future__ import annotations

import sys
from typing import Any

import torch

from .._internals import BareKernels, DisableTorchFunction, Op, call_kernel
from .._record.operators import Kwargs, tensors_in, traits_of
from .._record.recorder import Recorder
from .base import DeferredBase, has_own_dispatch
from .native_reads import layout_for

_LAYOUT = torch.ops.prim.layout.default


def dispatch(recorder: Recorder, mode: Any, op: Op, args: Any, kwargs: Kwargs) -> Any:
    if op is _LAYOUT and isinstance(args[0], DeferredBase):
        return layout_for(sys._getframe(2))
    tensors = list(tensors_in((args, kwargs)))
    if any(has_own_dispatch(type(tensor)) for tensor in tensors):
        return NotImplemented  # wrapper subclasses unwrap themselves first, and dispatch again
    if traits_of(op).is_composite:  # under inference_mode, these arrive without being decomposed
        with mode, DisableTorchFunction():
            return call_kernel(op, "CompositeImplicitAutograd", *args, **kwargs)
    with BareKernels():
        return recorder.record(op, args, kwargs, tensors)
