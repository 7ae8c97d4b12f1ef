"""Lets a DynamicCache grow in place, and shows an ordinary one to whoever looks at it.

Each layer's keys and values are views of a longer buffer. Only the rows after those views are ever
written, so no tensor that anyone holds changes. Whatever else is done to the cache replaces the
views, and then its contents are copied to new buffers.

Making every view anew would take a tenth of a small model's token. So the layers are given a
subclass that puts this off until a tensor is asked for, and get their own class back then.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Iterator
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
_LINE, _SLAB = 64, 32 << 20
_ROOM = "_fewbits_room"
_lock = threading.Lock()


def _settle(layer: Any) -> None:
    if (room := vars(layer).get(_ROOM)) is not None:  # or another thread has just done it
        room.settle()


def _settling(name: str) -> property:
    def get(layer: Any) -> Any:
        _settle(layer)
        return getattr(layer, name)

    def put(layer: Any, value: Any) -> None:
        _settle(layer)
        setattr(layer, name, value)

    return property(get, put)


def _length_of(layer: Any) -> Any:
    room = vars(layer).get(_ROOM)
    return layer.get_seq_length() if room is None else room.past


def _reduced(layer: Any, protocol: int) -> Any:
    _settle(layer)
    return layer.__reduce_ex__(protocol)


_OVERRIDES = {
    **{name: _settling(name) for name in ("keys", "values", "cumulative_length", "is_initialized")},
    "get_seq_length": _length_of,
    "__reduce_ex__": _reduced,
    "_layer_type": None,  # or transformers might register the subclass in its parent's place
}
_DEFERRED = {
    kind: type(kind.__name__, (kind,), _OVERRIDES)
    for kind in (DynamicLayer, DynamicSlidingWindowLayer)
}


def _zeros(shapes: list[tuple[int, ...]], dtype: torch.dtype) -> Iterator[Tensor]:
    """Tensors with storages of their own, cut from slabs.

    NumPy's zeros take no memory until they are written, and large ones get huge pages.
    """
    sizes = [math.prod(shape) * dtype.itemsize for shape in shapes]
    slab = np.empty(0, np.uint8)
    for index, (shape, size) in enumerate(zip(shapes, sizes, strict=True)):
        if len(slab) < size + _LINE:
            rest = sum(each + _LINE for each in sizes[index:])
            slab = np.zeros(min(rest, max(_SLAB // size, 1) * (size + _LINE)), np.uint8)
        start = -slab.ctypes.data % _LINE
        yield torch.from_numpy(slab[start : start + size]).view(dtype).view(shape)
        slab = slab[size + _LINE :]


def _zeros_on_gpu(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or only that mode could write to it
        return torch.zeros(shape, dtype=dtype, device=device)


def _check_layer(
    layer: Any,
    past: int,
    shape: tuple[int, int, int],
    kind: tuple[torch.dtype, torch.device],
    window: int | None,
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
    form = Tensor, (*shape[:2], held, shape[2]), *kind
    if any((type(t), t.shape, t.dtype, t.device) != form for t in _views_of(layer)):
        raise UnsupportedError("the cache's shape, dtype or device does not suit the call")
    if not (past if window is None else min(past, window - 1)) <= held <= past:
        raise UnsupportedError("the cache lacks some positions")
    return held


class Room:
    """The buffers behind one cache. It must not refer to the cache, which is its weak key."""

    def __init__(self, cache: Any, decoder: Decoder, sequences: int, length: int) -> None:
        for layer in cache.layers:
            _settle(layer)
        geometry, layers = decoder.geometry, cache.layers
        if not layers and cache.layer_class_to_replicate is DynamicLayer:
            layers = [DynamicLayer() for _ in geometry.layers]
        if len(layers) != len(geometry.layers):
            raise UnsupportedError("the cache has another number of layers than the model")
        self.past: int = cache.get_seq_length()
        width, kind = geometry.head_dim, (geometry.dtype, geometry.device)
        counts, shapes = [], list[tuple[int, ...]]()
        for layer, (heads, window) in zip(layers, geometry.layers, strict=True):
            counts.append(_check_layer(layer, self.past, (sequences, heads, width), kind, window))
            needed = counts[-1] + length
            shapes += [(sequences, heads, needed + max(128, needed // 4), width)] * 2
        self._buffers, zeros = [], _zeros(shapes, geometry.dtype)
        if decoder.is_graph:
            zeros = (_zeros_on_gpu(shape, *kind) for shape in shapes)
        for layer, held in zip(layers, counts, strict=True):
            keys, values = next(zeros), next(zeros)
            if held:  # one layer at a time, so that a large cache never exists twice
                layer.keys = keys[:, :, :held].copy_(layer.keys)
                layer.values = values[:, :, :held].copy_(layer.values)
            self._buffers.append(Cache(keys, values, self.past - held))
        self.bound = decoder.bind(self._buffers)
        self._new_layers = layers
        self._layers = [weakref.ref(layer) for layer in layers]  # they refer to the room
        self._views: list[Tensor] = []
        self._is_deferred = False

    def suits(self, cache: Any, decoder: Decoder, sequences: int, length: int) -> bool:
        """Whether the cache is as the last call left it, and has room for this one."""
        layers = cache.layers
        if self._new_layers or [*map(weakref.ref, layers)] != self._layers:
            return False
        views = chain.from_iterable(map(_views_of, layers))
        return (
            (self._is_deferred or all(map(is_, views, self._views)))
            and self.bound.holds(decoder.geometry, sequences, self.past, length)
            and self.bound.pinned.is_current()
        )

    def advance(self, cache: Any, length: int) -> None:
        """Takes note of the positions that a call has written."""
        self.past += length
        if self._is_deferred:
            return
        if self._new_layers:
            cache.layers[:], self._new_layers = self._new_layers, []
        for layer, (keys, values, _) in zip(cache.layers, self._buffers, strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys = layer.values = None
            vars(layer)[_ROOM], layer.__class__ = self, _DEFERRED[type(layer)]
        self._views, self._is_deferred = [], True

    def settle(self) -> None:
        """Makes the layers ordinary ones that hold all positions so far."""
        with _lock:  # threads may copy one cache at once
            if not self._is_deferred:
                return
            for reference, (keys, values, origin) in zip(self._layers, self._buffers, strict=True):
                if (layer := reference()) is None:
                    continue
                own, start, end = vars(layer), 0, self.past - origin
                if layer.is_sliding:
                    own["cumulative_length"] = self.past
                    start = 0 if own.get("record_past") else max(end + 1 - layer.sliding_window, 0)
                own["keys"], own["values"] = keys[:, :, start:end], values[:, :, start:end]
                self._views += own["keys"], own["values"]
                layer.__class__ = type(layer).__bases__[0]
                del own[_ROOM]
            self._is_deferred = False
