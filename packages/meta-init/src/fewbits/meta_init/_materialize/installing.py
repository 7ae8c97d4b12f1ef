"""Turns deferred tensors into their real ones in place, so that every reference to them follows."""

from __future__ import annotations

import gc
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._graph.memory import Layout, instances_of, storage_of
from .._internals import (
    TENSOR_HOOKS,
    BareKernels,
    DisableTorchFunction,
    swap_tensor_impl,
    use_count,
    view_base_of,
)
from .._tensor.base import set_class, slots_of
from .building import leaf_like
from .discovery import HeldTensor

# An attribute of a parameter whose class could not be changed: the object that replaced it.
SUCCESSOR = "_fewbits_successor"


class _LostGraph(torch.autograd.Function):
    """Raises on a backward pass through the constructor's autograd graph, which is not recorded."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, values: list[Tensor], name: str) -> Tensor:
        context.tensor_name = name
        return values[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise RuntimeError(
            f"{context.tensor_name!r} was computed from a parameter inside init_meta_context, "
            "which keeps values but not autograd graphs. Compute it in forward(), or detach it."
        )


def _is_swappable(tensor: Tensor) -> bool:
    try:
        swap_tensor_impl(tensor, tensor)
    except RuntimeError:
        return False
    return True


def require_swappable(holdings: list[HeldTensor]) -> None:
    torch.clear_autocast_cache()  # it holds weak references to weights, as the profiler does
    for holding in holdings:
        if not _is_swappable(holding.tensor):
            raise RuntimeError(
                f"materialize_module: native code holds a weak reference to {holding.name!r}, so "
                "it cannot be changed in place. If a profiler saw it, stop the profiler first."
            )
    if _held_by_ddp(holdings):
        gc.collect()  # a wrapper that was dropped may be waiting for this
        if names := _held_by_ddp(holdings):
            raise RuntimeError(
                f"materialize_module: DistributedDataParallel holds {names[0]!r}, and would stop "
                "averaging its gradient. Materialize the model before you wrap it."
            )


def _held_by_ddp(holdings: list[HeldTensor]) -> list[str]:
    """A parameter has no link to its wrapper, so one with native references starts a search."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    with DisableTorchFunction():
        held = [it for it in holdings if it.tensor.requires_grad and use_count(it.tensor) > 1]
    kinds: list[Any] = [DistributedDataParallel, *DistributedDataParallel.__subclasses__()]
    wrappers = instances_of(*kinds, since=held[0].tensor) if held else []
    reduced = {id(p) for ddp in wrappers if "reducer" in vars(ddp) for p in ddp.parameters()}
    return [holding.name for holding in held if id(holding.tensor) in reduced]


def install(results: list[tuple[HeldTensor, Tensor]]) -> None:
    with DisableTorchFunction():
        leaves = [pair for pair in results if pair[0].tensor.is_leaf]
        derived = [pair for pair in results if not pair[0].tensor.is_leaf]
        bases = {id(holding): _parameter_behind(holding.tensor) for holding, _ in derived}
        gradients = [(it.tensor, it.tensor.grad) for it, _ in leaves if it.tensor.grad is not None]
        for holding, real in leaves:
            _swap_in(holding, real)
        for holding, real in derived:
            _swap_in(holding, _with_graph(holding.name, real, bases[id(holding)]))
        for tensor, gradient in gradients:
            if tensor.requires_grad and gradient.shape == tensor.shape:
                tensor.grad = gradient.to(tensor)
    for module in {module for holding, _ in results for module, _ in holding.places}:
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def _parameter_behind(view: Tensor) -> Tensor | None:
    """The leaf that a tensor is a view of, if it is one."""
    base: Tensor | None = view_base_of(view)
    return base if base is not None and base.is_leaf and base.requires_grad else None


def _with_graph(name: str, real: Tensor, base: Tensor | None) -> Tensor:
    with BareKernels():
        is_view = base is not None and storage_of(base) is storage_of(real)
        layout = Layout.of(real)
    with torch.enable_grad():
        if base is not None and is_view and base.dtype == real.dtype and not real.is_conj():
            tracked = base.as_strided(layout.shape, layout.strides, layout.offset)
        else:
            anchor = torch.zeros((), requires_grad=True)
            tracked = _LostGraph.apply(anchor, [real], name)  # type: ignore[no-untyped-call]
    set_class(tracked, type(real))
    vars(tracked).update(vars(real))
    return tracked


def _swap_in(holding: HeldTensor, real: Tensor) -> None:
    tensor, kind = holding.tensor, type(holding.tensor)
    if not _is_swappable(real):  # a profiler saw transform make it
        with BareKernels():
            real = leaf_like(real, real, real.requires_grad)
    hooks = {name: getattr(tensor, name) for name in TENSOR_HOOKS}
    try:
        set_class(tensor, type(real))
    except TypeError:  # the classes have different slots, as DTensor and Parameter do
        vars(tensor)[SUCCESSOR] = real
        replace(holding, real)
        tensor = real
    else:
        for slot in slots_of(real):
            setattr(tensor, slot, getattr(real, slot))
        tensor.__dict__ = vars(real).copy()
        # Unlike swap_tensors, this accepts weak references and views, and LSTM has both.
        swap_tensor_impl(tensor, real)
        set_class(real, kind)  # old views keep it as their base
    for name, registered in hooks.items():
        if registered and tensor.requires_grad:
            setattr(tensor, name, registered)


def replace(holding: HeldTensor, successor: Tensor) -> None:
    for module, name in holding.places:
        setattr(module, name, successor)
