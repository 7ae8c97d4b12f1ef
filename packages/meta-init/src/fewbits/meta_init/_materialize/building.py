"""Makes the real tensors, one at a time, without touching the module."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from .._graph.memory import Layout, as_bytes, return_freed_memory, storage_of
from .._graph.placeholders import cell_of
from .._graph.replay import Replay
from .._graph.steps import Cell, FunctionStep, Version
from .._internals import DTENSOR_SHARD, IS_PARAM, BareKernels, make_subclass
from .._tensor.base import eager_class, has_own_dispatch, set_class, slots_of
from .discovery import HeldTensor, cells_of, inner_names, is_dtensor, leaves_of

Transform = Callable[[str, Tensor], Tensor]
_TRIM_AFTER_BYTES = 1 << 20


def _replay_order(holding: HeldTensor) -> tuple[int, int]:
    """Tensors with a common source come together, so that it is computed once and freed soon."""
    orders = [(step.origin, step.serial) for cell in holding.cells if (step := cell.step)]
    return min(orders) if orders else (-1, -1)


def _needs_temporaries(cell: Cell) -> bool:
    """Whether computing it allocates more than the result, as a cast or a load does."""
    step = cell.step
    return step is not None and (bool(step.reads) or type(step) is FunctionStep)


class Builder:
    """Constructing it does the work. It leaves ``results``, and ``kept`` for aliases."""

    def __init__(
        self, holdings: list[HeldTensor], device: torch.device | None, transform: Transform | None
    ) -> None:
        self._device, self._transform = device, transform
        self._uses = Counter(cell for holding in holdings for cell in holding.cells)
        self._replay = Replay(c.contents for c in self._uses if isinstance(c.contents, Version))
        self._memory: dict[Cell, UntypedStorage] = {}
        self._transformed: dict[tuple[Cell, Layout], Tensor] = {}
        # The memory that results still use. Deferred aliases elsewhere must come to share it.
        self.kept: dict[Cell, UntypedStorage] = {}
        self.results: list[tuple[HeldTensor, Tensor]] = []
        freed = 0
        # Without a transform or a wrapper, no code of the user's runs, and one guard serves all.
        is_bare = not (transform or any(holding.is_wrapper for holding in holdings))
        build = self._build_bare if is_bare else self._build
        with BareKernels() if is_bare else contextlib.nullcontext():
            for holding in sorted(holdings, key=_replay_order):
                self.results.append((holding, build(holding)))
                for cell in holding.cells:
                    if transform or device or _needs_temporaries(cell):
                        freed += cell.nbytes
                if freed >= _TRIM_AFTER_BYTES:
                    return_freed_memory()
                    freed = 0

    def _build_bare(self, holding: HeldTensor) -> Tensor:
        (cell,) = holding.cells
        storage = self.kept[cell] = self._storage(cell)
        return _over(storage, holding.tensor)

    def _build(self, holding: HeldTensor) -> Tensor:
        cells = holding.cells
        result = self._real(holding.tensor)
        if self._transform and holding.is_parameter and not nn.parameter.is_lazy(result):
            result = self._transformed_once(self._transform, holding, result)
        with BareKernels():
            used = [storage_of(leaf) for leaf in leaves_of(result) if leaf.layout == torch.strided]
        for cell in cells:
            if any(storage is self._memory[cell] for storage in used):
                self.kept[cell] = self._memory[cell]
            self._uses[cell] -= 1
            if not self._uses[cell]:
                del self._memory[cell]
        return result

    def _storage(self, cell: Cell) -> UntypedStorage:
        if cell not in self._memory:
            storage = cell.contents
            if isinstance(storage, Version):
                storage = self._replay.take(storage)
            if self._device is not None:
                storage = storage_of(as_bytes(storage).to(self._device))
            self._memory[cell] = storage
        return self._memory[cell]

    def _real(self, tensor: Any) -> Tensor:
        if names := inner_names(tensor):
            parts, context = tensor.__tensor_flatten__()
            inner = {name: getattr(tensor, name) for name in parts}
            inner.update({name: self._real(inner[name]) for name in names})
            real: Tensor = tensor.__tensor_unflatten__(
                inner, context, tensor.shape, tensor.stride()
            )
            vars(real).update({k: v for k, v in vars(tensor).items() if k not in vars(real)})
            return real.requires_grad_(tensor.requires_grad and tensor.is_leaf)
        cell = cell_of(tensor)
        if cell is None:
            return tensor if self._device is None else tensor.to(self._device)  # type: ignore[no-any-return]
        with BareKernels():
            return _over(self._storage(cell), tensor)

    def _transformed_once(self, transform: Transform, holding: HeldTensor, real: Tensor) -> Tensor:
        """Two parameters over the same bytes are one tensor: a write must not hit it twice."""
        cell = cell_of(holding.tensor)
        if cell is None:
            return _as_parameter(real, _call(transform, holding.name, real))
        with BareKernels():
            key = cell, Layout.of(holding.tensor)
        if key in self._transformed:
            return _as_parameter(real, self._transformed[key].detach())
        result = self._transformed[key] = _as_parameter(real, _call(transform, holding.name, real))
        return result


def _over(storage: UntypedStorage, deferred: Tensor) -> Tensor:
    values = Layout.of(deferred).over(storage)
    return leaf_like(deferred, values, deferred.requires_grad and deferred.is_leaf)


def leaf_like(template: Tensor, values: Tensor, requires_grad: bool) -> Tensor:
    """A new leaf over ``values``, with the template's eager class and attributes."""
    tensor: Tensor = make_subclass(eager_class(type(template)), values, requires_grad)
    vars(tensor).update(vars(template))
    for slot in slots_of(template):
        setattr(tensor, slot, getattr(template, slot))
    return tensor


def _call(transform: Transform, name: str, real: Tensor) -> Tensor:
    with torch.no_grad():
        result = transform(name, real)
    if not isinstance(result, Tensor):
        raise TypeError(
            f"materialize_module: transform must return a tensor, but for {name!r} it returned "
            f"{type(result).__name__}."
        )
    if cells_of(result):
        raise ValueError(
            f"materialize_module: for {name!r}, transform returned a tensor that is still "
            "deferred. Compute the result from the tensor that transform is given."
        )
    return result


def _compact(values: Tensor) -> Tensor:
    """Copies a slice, which would otherwise keep its whole storage alive."""
    is_plain = values.layout == torch.strided and not has_own_dispatch(type(values))
    return values.clone() if is_plain and values.nbytes < storage_of(values).nbytes() else values


def _as_parameter(real: Tensor, result: Tensor) -> Tensor:
    """Always a new object: installing takes its storage, and transform may have kept ``result``."""
    if result is real:
        with BareKernels():
            return leaf_like(real, real, real.requires_grad)
    was_chosen = isinstance(result, nn.Parameter)
    is_opaque = has_own_dispatch(type(result))
    trainable = (result.is_floating_point() or result.is_complex()) and (
        is_dtensor(result) or not is_opaque
    )
    requires_grad = result.requires_grad if was_chosen else real.requires_grad and trainable
    if is_opaque:
        parameter: Tensor = nn.Parameter(result, requires_grad)
        if is_dtensor(result):
            setattr(parameter, DTENSOR_SHARD, _compact(getattr(parameter, DTENSOR_SHARD)))
    else:
        with BareKernels():
            values = _compact(result.detach())
            is_plain = type(result) is Tensor and not has_own_dispatch(type(real))
            parameter = leaf_like(real if is_plain else result, values, requires_grad)
        if type(parameter) is Tensor:
            set_class(parameter, nn.Parameter)
        elif not isinstance(parameter, nn.Parameter):
            vars(parameter)[IS_PARAM] = True
    for source in result, *([] if has_own_dispatch(type(real)) else [real]):
        vars(parameter).update({k: v for k, v in vars(source).items() if k not in vars(parameter)})
    return parameter
