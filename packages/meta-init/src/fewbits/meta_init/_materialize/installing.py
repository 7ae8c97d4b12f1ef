"""Turns deferred tensors into their real ones in place, so that every reference to them follows."""

from __future__ import annotations

import gc
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._graph.memory import BareKernels, Layout, storage_of
from .._tensor.base import set_class, slots_of
from .building import dressed_as
from .discovery import Holding

_C: Any = torch._C
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")

# On a parameter that could not take its result's class: the object that replaced it.
SUCCESSOR = "_fewbits_successor"


class _LostGraph(torch.autograd.Function):
    """Stands for a graph that the constructor built. Dropping it quietly would drop gradients."""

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
        _C._swap_tensor_impl(tensor, tensor)
    except RuntimeError:
        return False
    return True


def require_swappable(holdings: list[Holding]) -> None:
    torch.clear_autocast_cache()  # which watches weights as the profiler does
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


def _held_by_ddp(holdings: list[Holding]) -> list[str]:
    """Nothing leads from a parameter to the wrapper, which native code's references give away."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    with _C.DisableTorchFunction():
        held = [
            it
            for it in holdings
            if it.tensor.requires_grad and _C.TensorBase._use_count(it.tensor) > 1
        ]
    kinds = DistributedDataParallel, *DistributedDataParallel.__subclasses__()
    wrappers = [
        found for found in (gc.get_referrers(*kinds) if held else ()) if type(found) in kinds
    ]
    reduced = {id(p) for ddp in wrappers if "reducer" in vars(ddp) for p in ddp.parameters()}
    return [holding.name for holding in held if id(holding.tensor) in reduced]


def install(results: list[tuple[Holding, Tensor]]) -> None:
    with _C.DisableTorchFunction():
        leaves = [pair for pair in results if pair[0].tensor.is_leaf]
        derived = [pair for pair in results if not pair[0].tensor.is_leaf]
        bases = {id(holding): _parameter_behind(holding.tensor) for holding, _ in derived}
        gradients = [(holding.tensor, holding.tensor.grad) for holding, _ in leaves]
        for holding, real in leaves:
            _become(holding, real)
        for holding, real in derived:
            _become(holding, _with_graph(holding.name, real, bases[id(holding)]))
        for tensor, gradient in gradients:
            if gradient is not None and tensor.requires_grad and gradient.shape == tensor.shape:
                tensor.grad = gradient.to(tensor)
    for module in {module for holding, _ in results for module, _ in holding.places}:
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def _parameter_behind(view: Tensor) -> Tensor | None:
    """The leaf that a tensor is a view of, if it is one."""
    base = view._base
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


def _become(holding: Holding, real: Tensor) -> None:
    tensor, kind = holding.tensor, type(holding.tensor)
    if not _is_swappable(real):  # a profiler saw transform make it
        with BareKernels():
            real = dressed_as(real, real, real.requires_grad)
    hooks = {name: getattr(tensor, name) for name in _HOOKS}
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
        _C._swap_tensor_impl(tensor, real)
        set_class(real, kind)  # old views keep it as their base
    for name, registered in hooks.items():
        if registered and tensor.requires_grad:
            setattr(tensor, name, registered)


def replace(holding: Holding, successor: Tensor) -> None:
    for module, name in holding.places:
        setattr(module, name, successor)
