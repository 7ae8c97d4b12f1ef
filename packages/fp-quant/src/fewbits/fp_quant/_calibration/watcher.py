"""Captures the input activations of each weight, without changing the model.

It intercepts the matmul ops and recognises a weight by its address. Module hooks would miss
every weight that a parent reads directly, as stacked experts and nn.MultiheadAttention do.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._internals import TorchDispatchMode

aten = torch.ops.aten

# The position of each op's left operand. The right one follows it.
MATMULS = {aten.mm: 0, aten.bmm: 0, aten.mv: 0, aten.addmm: 1, aten.baddbmm: 1, aten.addmv: 1}
_GROUPED = "_grouped_mm", "grouped_mm_fallback"  # torch's, and transformers' for older torch
_COPIES = aten._to_copy, aten.clone, aten.index


class Reader(NamedTuple):
    """A weight by name, and one expert of it if it is a stack."""

    name: str
    expert: int


class _Watched(NamedTuple):
    name: str
    weight: Tensor  # [outputs, inputs] or [experts, outputs, inputs], with the model's strides
    experts: Sequence[int]

    def offset_of(self, view: Tensor) -> int | None:
        """How many elements into the weight the view starts, if it is a view of it."""
        weight = self.weight
        offset = (view.data_ptr() - weight.data_ptr()) // weight.element_size()
        if offset < 0 or view.device != weight.device:
            return None
        last = sum((size - 1) * weight.stride(dim) for dim, size in enumerate(weight.shape))
        return offset if offset <= last else None

    def is_contracted_in(self, right: Tensor) -> bool:
        """Whether a matmul with this right operand contracts all of the weight's input channels."""
        inputs, step = self.weight.shape[-1], self.weight.stride(-1)
        return right.shape[-2] == inputs and (inputs == 1 or right.stride(-2) == step)

    def expert_at(self, offset: int) -> int:
        step = self.weight.stride(0) if self.weight.ndim == 3 else 0
        return self.experts[offset // step % len(self.experts) if step else 0]


def is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and type(tensor) in (Tensor, nn.Parameter)


class Watcher(TorchDispatchMode):
    """Calls ``see(reader, rows)`` with the [tokens, inputs] activations of each weight."""

    def __init__(self, weights: dict[str, Tensor], see: Callable[[Reader, Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._see = see
        self._by_storage: dict[int, list[_Watched]] = {}
        for name, weight in weights.items():
            watched = _Watched(name, weight, range(len(weight) if weight.ndim == 3 else 1))
            self._by_storage.setdefault(weight.untyped_storage().data_ptr(), []).append(watched)
        # The latest cast of a weight or choice of its experts. Holding it keeps its address ours.
        self._copies: list[_Watched] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, getattr(func, "overloadpacket", None)
        if op in MATMULS:
            left, right = args[MATMULS[op] :][:2]
            if is_plain(left) and is_plain(right):
                right = right[:, None] if right.ndim == 1 else right
                self._matmul(left, right)
                self._matmul(right.mT, left.mT)
        elif getattr(op, "__name__", None) in _GROUPED:
            ends = args[2] if len(args) > 2 else kwargs.get("offs")
            if is_plain(args[0]) and is_plain(args[1]) and args[1].ndim == 3:
                self._matmul(args[0], args[1], ends)
        result = self._call(func, args, kwargs)
        if op in _COPIES:
            self._follow(args[0], args[1] if op is aten.index else [], result)
        return result

    def _note(self, reader: Reader, rows: Tensor) -> None:
        """Subclasses override it: their own method as ``see`` would hold memory in a cycle."""
        self._see(reader, rows)

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs the op, after ``_note`` has had its inputs."""
        return func(*args, **kwargs)

    def _owners(self, view: Tensor) -> Iterator[tuple[_Watched, int]]:
        for watched in self._by_storage.get(view.untyped_storage().data_ptr(), []) + self._copies:
            if (offset := watched.offset_of(view)) is not None:
                yield watched, offset

    def _matmul(self, left: Tensor, right: Tensor, ends: Tensor | None = None) -> None:
        for watched, offset in self._owners(right):
            if not (left.numel() and watched.is_contracted_in(right)):
                continue
            parts: Sequence[Tensor] = [left.reshape(-1, left.shape[-1])]
            if ends is not None and left.ndim == 2:
                parts = [left[a:b] for a, b in itertools.pairwise([0, *ends.tolist()])]
            elif right.ndim == 3 and watched.weight.ndim == 3:
                parts = left.unbind()
            by_expert: dict[int, list[Tensor]] = {}
            for index, rows in enumerate(parts):
                expert = watched.expert_at(offset + index * right.stride(0))
                by_expert.setdefault(expert, []).append(rows)
            for expert, pieces in by_expert.items():
                rows = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
                if len(rows):
                    self._note(Reader(watched.name, expert), rows)

    def _follow(self, source: Tensor, indices: list[Tensor | None], copy: Tensor) -> None:
        if not (is_plain(source) and source.ndim == copy.ndim >= 2 and copy.numel()):
            return
        copies = []
        for watched, offset in self._owners(source):
            count = len(source) if source.ndim == 3 else 1
            experts = [watched.expert_at(offset + i * source.stride(0)) for i in range(count)]
            if indices:
                ids = indices[0]
                if source.ndim != 3 or len(indices) != 1 or ids is None:
                    continue
                experts = torch.tensor(experts)[ids.cpu()].tolist()
            if watched.is_contracted_in(source.mT):
                copies.append(_Watched(watched.name, copy, experts))
            elif watched.is_contracted_in(source):
                copies.append(_Watched(watched.name, copy.mT, experts))
        self._copies = copies or self._copies
