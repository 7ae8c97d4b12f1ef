"""Watches one run of a block: the unquantized stream whole, the quantized one up to a layer.

The order of the layers, their shared inputs and their residual connections are all read from the
ops that run, so no architecture needs to be known.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._internals import tree_map_only
from .blocks import Reached
from .matmul import run_op
from .watcher import MATMULS, Reader, Watcher, is_plain

aten = torch.ops.aten

# After one of these, as in a router, the two streams' rows may no longer be the same tokens.
_CHOICES = {aten.topk, aten.sort, aten.argmax, aten.argmin, aten.nonzero, aten.masked_select}
_LINEAR = aten.mm.default, aten.addmm.default


def _is_costly(func: Any) -> bool:
    return func in _LINEAR or func.__name__.startswith("_scaled_dot_product")


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) and is_plain(values) else []


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Sum:
    """Follows a layer's output through the additions that are its only use, as a residual's is."""

    def __init__(self, output: Tensor) -> None:
        self.adds, self.total = 0, output
        self._terms, self._is_open = [output], True  # holding them keeps their addresses ours

    def follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        op = getattr(func, "overloadpacket", None)
        if getattr(func, "is_view", False) or op is aten._unsafe_view:
            return
        operands, latest = _tensors(args), _address(self._terms[-1])
        earlier = {_address(term) for term in self._terms} - {latest}
        uses = [tensor for tensor in operands if _address(tensor) == latest]
        if any(_address(tensor) in earlier for tensor in operands):
            self.adds, self._is_open = 0, False
        elif self._is_open and (uses or op in MATMULS):
            is_add = op in (aten.add, aten.add_) and len(uses) == 1 and not kwargs
            self._is_open = is_add and self._keeps_rows(uses[0], result)
            if self._is_open:
                self._terms.append(result)
                self.adds, self.total = self.adds + 1, result.reshape(self.total.shape).clone()

    def _keeps_rows(self, term: Tensor, result: Tensor) -> bool:
        is_whole = term.numel() == self.total.numel() and term.shape[-1:] == self.total.shape[-1:]
        return is_whole and term.is_contiguous() and is_plain(result) and result.shape == term.shape


@dataclass
class Stage:
    """Consecutive weights with one input, and what the quantized stream should match there."""

    names: list[str]
    amax: float
    # The input, or else the output after this many additions.
    values: Tensor
    adds: int = 0


class Tracer(Watcher):
    """Finds a block's stages. ``see`` is called as by any watcher."""

    def __init__(self, weights: dict[str, Tensor], see: Callable[[Reader, Tensor], None]) -> None:
        super().__init__(weights, see)
        self._weights = weights
        self._stages: list[Stage] = []
        self._sums: list[tuple[Stage, _Sum]] = []
        self._calls, self._is_routed = Counter[str](), False
        self._new_rows: Tensor | None = None
        self.costly_bytes = 0

    def stages(self) -> list[Stage]:
        """In order. A weight that is routed to, or runs twice, is in none."""
        for stage, found in self._sums:
            if found.adds and len(stage.names) == 1:
                stage.values, stage.adds = found.total, found.adds
        return [s for s in self._stages if all(self._calls[name] == 1 for name in s.names)]

    def _note(self, reader: Reader, rows: Tensor) -> None:
        super()._note(reader, rows)
        self._calls[reader.name] += 1
        if self._is_routed or self._weights[reader.name].ndim == 3 or self._calls[reader.name] > 1:
            return
        latest = self._stages[-1].values if self._stages else None
        if latest is not None and latest.device == rows.device and torch.equal(latest, rows):
            self._stages[-1].names.append(reader.name)
        else:
            amax = max(abs(float(end)) for end in rows.aminmax())
            self._stages.append(Stage([reader.name], amax, rows.clone()))
            self._new_rows = rows

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result, op = run_op(func, args, kwargs), getattr(func, "overloadpacket", None)
        for _, found in self._sums:
            found.follow(func, args, kwargs, result)
        rows, self._new_rows = self._new_rows, None
        if rows is not None and func in _LINEAR and not kwargs:
            stage = self._stages[-1]
            shape = len(rows), len(self._weights[stage.names[0]])
            if rows.data_ptr() == args[-2].data_ptr() and result.shape == shape:
                self._sums.append((stage, _Sum(result)))
        is_masked = op is aten.index and any(t.dtype == torch.bool for t in _tensors(args[1]))
        self._is_routed |= op in _CHOICES or is_masked
        if _is_costly(func):
            self.costly_bytes += sum(tensor.nbytes for tensor in _tensors(result))
        return result


class Probe(Watcher):
    """Ends the run at a stage, with its input ``rows`` and its counterpart of ``Stage.values``.

    If that is a sum, it lacks the stage's own product, which the Hessian gives for less.
    Each stage starts the block again. ``memo`` holds the costly results that earlier stages' runs
    had before they ended, in order, so that none is computed twice. Without a stage, that is all.
    """

    def __init__(
        self, weights: dict[str, Tensor], stage: Stage | None, memo: list[Any] | None
    ) -> None:
        watched = {name: weights[name] for name in stage.names[:1]} if stage else {}
        super().__init__(watched, lambda *_: None)
        self._adds, self._memo, self._records = stage.adds if stage else 0, memo, bool(stage)
        self._known = iter(list(memo or []))
        self._sum: _Sum | None = None
        self.rows: Tensor | None = None
        self.values: Tensor | None = None

    def _note(self, reader: Reader, rows: Tensor) -> None:
        if self.rows is None:
            self.rows = rows.to(torch.float32, copy=True)
        if not self._adds:
            self.values = self.rows
            raise Reached

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        is_kept = self.rows is None and self._memo is not None and _is_costly(func)
        if is_kept and (known := next(self._known, None)) is not None:
            return tree_map_only(Tensor, torch.clone, known)
        if self.rows is not None and self._sum is None:
            bias = args[0] if func is aten.addmm.default else 0
            self._sum = _Sum(args[-2].new_zeros(len(self.rows), args[-1].shape[1]).add_(bias))
            return self._sum.total
        result = run_op(func, args, kwargs)
        if is_kept and self._records and self._memo is not None:
            self._memo.append(tree_map_only(Tensor, torch.clone, result))
        if self._sum is not None:
            self._sum.follow(func, args, kwargs, result)
            if self._sum.adds == self._adds:
                self.values = self._sum.total
                raise Reached
        return result
