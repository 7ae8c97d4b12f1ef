"""A list of ops that is validated once, and then run for each token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import cpu
from .._backends.cpu import extension
from .._backends.cuda import driver
from .._backends.dispatch import backend_for
from .._backends.forced import forced_backend
from .._backends.structs import DTYPE_IDS
from . import fixed_shapes, graph, reference
from .changes import Pinned
from .ops import Batch, Cache, Op
from .pages import use_huge_pages
from .structs import (
    MAX_POSITIONS,
    STEP,
    address_of,
    describe_caches,
    describe_ops,
)
from .validation import check_batch, require, require_readable, tensors_in, validate

# A long prompt returns to Python this often, so that it can be interrupted.
_TOKENS_AT_ONCE = 576


def obstacle() -> str | None:
    """Why this thread's calls would not run natively."""
    if (forced := forced_backend.get()) not in (None, "cpu"):
        return f"the {forced} back end is forced"
    return None


class Geometry(NamedTuple):
    """What caches must suit. ``layers`` has each attention's heads of keys, and its window."""

    dtype: torch.dtype
    head_dim: int
    layers: tuple[tuple[int, int | None], ...]
    device: torch.device


class BoundCaches:
    """One cache for each attention. Their tensors may move, but must keep their shapes."""

    def __init__(self, caches: Sequence[Cache], geometry: Geometry) -> None:
        require(len(caches) == len(geometry.layers), "each attention needs one cache")
        self.caches, self._geometry, self._sequences = caches, geometry, len(caches[0].keys)
        self._least_past, self._end = 0, MAX_POSITIONS
        for (keys, values, origin), (heads, window) in zip(caches, geometry.layers, strict=True):
            form = geometry.dtype, (self._sequences, heads, keys.shape[-2], geometry.head_dim)
            for tensor in keys, values:
                require_readable(tensor, geometry.device)
                require((tensor.dtype, tensor.shape) == form, f"a cache must be {form}")
            require(origin == 0 or (origin > 0 and window), "only a window lets positions go")
            if origin and window:
                self._least_past = max(self._least_past, origin + window - 1)
            self._end = min(self._end, origin + keys.shape[-2])
        self.pinned = Pinned(list(tensors_in(tuple(caches))))
        self.table = describe_caches(caches)
        self.graph: graph.TokenGraph | None = None

    def holds(self, geometry: Geometry, sequences: int, past: int, length: int) -> bool:
        """Whether they have every position that such a call reads or writes."""
        return (geometry, sequences) == (
            self._geometry,
            self._sequences,
        ) and self._least_past <= past <= self._end - length


class Decoder:
    """Raises ValueError if the ops do not fit together. ``dtype`` is the caches' and the logits'.

    Before each ``run``, ask ``is_current`` and the caches' ``pinned.is_current``. If a tensor has
    moved or changed its form, make a new one. Tensors' values may change at any time between calls.

    On a GPU it takes one token of each sequence, as a CUDA graph. ``obstacle`` says why it would
    be slow, if it would.
    """

    def __init__(self, ops: Sequence[Op], dtype: torch.dtype) -> None:
        self._ops = ops = tuple(ops)
        require(dtype in DTYPE_IDS, f"the dtype must be fp32, bf16 or fp16, not {dtype}")
        attentions, self._vocabulary, device = validate(ops)
        layers = tuple((op.key.shape[0] // op.head_dim, op.window) for op in attentions)
        self.geometry = Geometry(dtype, attentions[0].head_dim, layers, device)
        tensors = list({id(tensor): tensor for tensor in tensors_in(ops)}.values())
        # Through .data, a parameter can take another form at the same address.
        self._pinned = Pinned(tensors, [t for t in tensors if isinstance(t, torch.nn.Parameter)])
        self.is_current = self._pinned.is_current
        self.is_graph = graph.serves(device)
        if self.is_graph:
            self.obstacle = fixed_shapes.obstacle(ops)
            if device.type == "cuda" and (reason := driver.obstacle(device)):
                self.obstacle = f"the cuda back end cannot run, because {reason}"
            return
        self.obstacle = library if isinstance(library := extension.load(), str) else None
        self._tables = describe_ops(ops)
        use_huge_pages(tensors)

    def bind(self, caches: Sequence[Cache]) -> BoundCaches:
        return BoundCaches(caches, self.geometry)

    def run(self, batch: Batch, caches: BoundCaches) -> Tensor:
        """Appends to the caches, and returns logits of shape [sequences, keep, vocabulary]."""
        tokens, positions, mask, past, keep, frequencies, amplitude = batch
        geometry, (sequences, length) = self.geometry, tokens.shape
        check_batch(batch, geometry.head_dim, geometry.device)
        require(caches.holds(geometry, sequences, past, length), "the caches do not suit the call")
        if self.is_graph:
            require(length == 1, "a graph takes one token of each sequence")
            caches.graph = caches.graph or graph.TokenGraph(self._ops, caches.caches)
            return caches.graph.run(batch)
        logits = tokens.new_empty((sequences, keep, self._vocabulary), dtype=geometry.dtype)
        if backend_for(tokens) is not cpu:
            reference.run(self._ops, batch, caches.caches, logits)
            return logits
        library = extension.load()
        assert not isinstance(library, str)
        tables = *self._tables, caches.table
        others = self._pinned.tensors, caches.pinned.tensors, batch, (logits,)
        for begin in range(0, sequences * length, _TOKENS_AT_ONCE):
            # fmt: off
            step = STEP.pack(
                library.isa, torch.get_num_threads(), DTYPE_IDS[geometry.dtype], amplitude,
                tables[0].data_ptr(), len(self._ops), geometry.head_dim, caches.table.data_ptr(),
                length, past, keep, begin, min(begin + _TOKENS_AT_ONCE, sequences * length),
                tokens.data_ptr(), positions.data_ptr(), length * (positions.numel() > length),
                address_of(mask), frequencies.data_ptr(), logits.data_ptr(),
            )
            # fmt: on
            launch(library.module, step, tables, others)
        return logits


def launch(module: Any, step: bytes, tables: Sequence[Tensor], others: Sequence[Any]) -> None:
    """The tests copy the tables and the other tensors from here to a sanitized program."""
    module.run_decoder(step)
