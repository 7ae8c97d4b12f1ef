"""Applies a module-wide conversion to one tensor, except for its change of dtype."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ._invariant import DTypeInvariantTensor, as_invariant, castable

# What nn.Module._apply runs on each tensor. It is opaque: only its results say what it does.
Conversion = Callable[[Tensor], Tensor]

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def convert_keeping_dtype(convert: Conversion, tensor: Tensor) -> Tensor:
    values = castable(tensor)
    kept = _convert_values(convert, values)
    if kept is values:
        return tensor
    return as_invariant(kept) if isinstance(tensor, DTypeInvariantTensor) else kept


def _convert_values(convert: Conversion, values: Tensor) -> Tensor:
    if values.is_complex():
        # A trial on the values would warn that imaginary parts are lost, when they are not.
        for dtype in torch.float32, torch.float64:
            probe = convert(values.new_empty(0, dtype=dtype))
            if probe.dtype != dtype:
                return values.to(probe.device)
    trial = convert(values)
    if trial.dtype == values.dtype:
        return trial
    moved = values.to(trial.device)
    if values.layout == torch.strided and values.ndim in _CHANNELS_LAST:
        for layout in _CHANNELS_LAST[values.ndim], torch.contiguous_format:
            if trial.is_contiguous(memory_format=layout):
                return moved.contiguous(memory_format=layout)
    return moved
