"""Keeps the matrices of a model's blocks out of memory, except while they are needed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._internals import own_parameters
from .._slots import Slot, slots_of, tied_groups
from .blocks import blocks_of, intercepted, nan_placeholder


def loadable(model: nn.Module) -> dict[str, nn.Module]:
    """The name of each matrix that belongs to one block alone, with that block."""
    blocks = {inner: block for block in blocks_of(model) for inner in block.modules()}
    return {
        slot.name: blocks[slot.module]
        for slot, *ties in tied_groups(slots_of(model, "calibrate"))
        if not ties and slot.is_parameter and slot.tensor.ndim > 1 and slot.module in blocks
    }


def _put(slot: Slot, values: Tensor) -> None:
    own_parameters(slot.module)[slot.attribute] = nn.Parameter(values, requires_grad=False)


class Loader:
    """Of a model that is all in memory, until ``take`` says otherwise."""

    def __init__(self) -> None:
        self._absent: dict[nn.Module, list[Slot]] = {}
        self._read: Callable[[str], Tensor]

    def take(
        self,
        model: nn.Module,
        names: Collection[str],
        read: Callable[[str], Tensor],
        device: torch.device,
    ) -> None:
        """Moves the model to the device without these ``loadable`` weights, which ``read`` has."""
        self._read, blocks = read, loadable(model)
        slots = {s: s.tensor.shape for s in slots_of(model, "calibrate") if s.name in names}
        for slot in slots:
            _put(slot, slot.tensor.new_empty(0))  # moving a placeholder would fill it in
        model.to(device)
        for slot, shape in slots.items():
            _put(slot, nan_placeholder(slot.tensor.new_empty(()).expand(shape)))
            self._absent.setdefault(blocks[slot.name], []).append(slot)

    @property
    def absent(self) -> dict[nn.Module, list[str]]:
        return {block: [slot.name for slot in slots] for block, slots in self._absent.items()}

    def load(self, blocks: Iterable[nn.Module]) -> dict[nn.Module, list[Slot]]:
        """Returns those that were absent."""
        loaded = {block: self._absent.pop(block) for block in blocks if block in self._absent}
        for slots in loaded.values():
            for slot in slots:
                _put(slot, self._read(slot.name).to(slot.tensor))
        return loaded

    @contextmanager
    def holding(self, blocks: Iterable[nn.Module]) -> Iterator[None]:
        loaded = self.load(blocks)
        try:
            yield
        finally:
            for slots in loaded.values():
                for slot in slots:
                    _put(slot, nan_placeholder(slot.tensor))
            self._absent |= loaded

    def on_demand(self) -> AbstractContextManager[None]:
        """Any block that runs is loaded for that call."""

        def call(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
            with self.holding([block]):
                return forward(*args, **kw)

        return intercepted(list(self._absent), call)
