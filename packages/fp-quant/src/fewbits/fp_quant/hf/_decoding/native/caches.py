"""Lets a DynamicCache grow in place, and leaves it an ordinary one after every call.

Each layer's keys and values are views of a longer buffer. Only the rows after those views are ever
written, so no tensor that anyone holds changes. Whatever else is done to the cache replaces the
views, and then its contents are copied to new buffers.
"""

from __future__ import annotations

import math
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from fewbits.kernels._decoder import Cache, Decoder

from .describe import UnsupportedError

_views_of = attrgetter("keys", "values")
_LINE = 64


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Unlike torch's, NumPy's zeros take no memory until they are written."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _LINE, np.uint8)
    aligned = memory[-memory.ctypes.data % _LINE :][:size]
    return torch.from_numpy(aligned).view(dtype).view(shape)


def _check_layer(
    layer: Any, past: int, shape: tuple[int, int, int], dtype: torch.dtype, window: int | None
) -> int:
    """Returns the number of positions that the layer holds."""
    if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
        raise UnsupportedError(f"the cache has a {type(layer).__name__}")
    if layer.is_sliding and (layer.sliding_window != window or window == 1):
        raise UnsupportedError("the cache's sliding window does not suit the model")
    if layer.get_seq_length() != past:
        raise UnsupportedError("the cache's layers differ in length")
    if not past:
        return 0
    held: int = layer.keys.shape[-2]
    form = Tensor, (*shape[:2], held, shape[2]), dtype, True
    if any((type(t), t.shape, t.dtype, t.is_cpu) != form for t in _views_of(layer)):
        raise UnsupportedError("the cache's shape, dtype or device does not suit the call")
    if not (past if window is None else min(past, window - 1)) <= held <= past:
        raise UnsupportedError("the cache lacks some positions")
    return held


class Room:
    """The buffers behind one cache. It must not refer to the cache, which is its weak key."""

    def __init__(self, cache: Any, decoder: Decoder, sequences: int, length: int) -> None:
        geometry, layers = decoder.geometry, cache.layers
        if not layers and cache.layer_class_to_replicate is DynamicLayer:
            layers = [DynamicLayer() for _ in geometry.layers]
        if len(layers) != len(geometry.layers):
            raise UnsupportedError("the cache has another number of layers than the model")
        self.past: int = cache.get_seq_length()
        width, dtype = geometry.head_dim, geometry.dtype
        counts = [
            _check_layer(layer, self.past, (sequences, heads, width), dtype, window)
            for layer, (heads, window) in zip(layers, geometry.layers, strict=True)
        ]
        self._layers, self._buffers = list(layers), []
        for layer, (heads, _), held in zip(layers, geometry.layers, counts, strict=True):
            capacity = held + length + max(128, (held + length) // 4)
            keys, values = (_zeros((sequences, heads, capacity, width), dtype) for _ in range(2))
            if held:  # one layer at a time, so that the cache never exists twice
                layer.keys = keys[:, :, :held].copy_(layer.keys)
                layer.values = values[:, :, :held].copy_(layer.values)
            self._buffers.append(Cache(keys, values, self.past - held))
        self.bound = decoder.bind(self._buffers)
        self._views: list[Tensor] = []

    def suits(self, cache: Any, decoder: Decoder, sequences: int, length: int) -> bool:
        """Whether the cache is as the last call left it, and has room for this one."""
        return (
            bool(self._views)
            and cache.layers == self._layers
            and all(map(is_, chain.from_iterable(map(_views_of, self._layers)), self._views))
            and self.bound.holds(decoder.geometry, sequences, self.past, length)
            and self.bound.pinned.is_current()
        )

    def advance(self, cache: Any, length: int) -> None:
        """Shows the cache the positions that a call has written."""
        end = self.past = self.past + length
        if not self._views:
            cache.layers[:] = self._layers
            for layer, (keys, values, _) in zip(self._layers, self._buffers, strict=True):
                if not layer.is_initialized:
                    layer.lazy_initialization(keys, values)
        views = self._views = []
        for layer, (keys, values, origin) in zip(self._layers, self._buffers, strict=True):
            start = 0
            if layer.is_sliding:
                kept = layer.keys.shape[-2] if layer.cumulative_length else 0
                kept = kept + length if getattr(layer, "record_past", False) else None
                start = max(end - origin - (kept or layer.sliding_window - 1), 0)
                layer.cumulative_length = end
            count = end - origin - start
            layer.keys, layer.values = keys.narrow(2, start, count), values.narrow(2, start, count)
            views += layer.keys, layer.values
