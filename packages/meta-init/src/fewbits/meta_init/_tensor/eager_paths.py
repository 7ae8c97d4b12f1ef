"""Special cases for functions that behave differently under a dispatch mode or on a subclass.

Some choose another algorithm there, which rounds differently, and some read memory directly.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._graph.memory import Layout, device_of
from .._graph.placeholders import Wrap, cell_of, placeholder, placeholder_for
from .._graph.steps import unavailable
from .._internals import BareKernels, DisableTorchFunction, disable_dispatch_modes
from .._record.operators import Kwargs, substitute, tensors_in
from .._record.session import real_value
from .base import has_own_dispatch

_linalg = torch.linalg

# On plain tensors that need no gradient, these skip the singular vectors or eigenvectors.
_SPECTRAL = {
    _linalg.svdvals,
    _linalg.eigvals,
    _linalg.eigvalsh,
    _linalg.cond,
    _linalg.matrix_rank,
    torch.nuclear_norm,
}
# These read their arguments' memory directly, and keep it.
_SPARSE = {
    getattr(torch, f"sparse_{layout}_tensor")
    for layout in ("coo", "csr", "csc", "bsr", "bsc", "compressed")
}
_NORMS = {_linalg.norm, _linalg.matrix_norm, torch.norm, Tensor.norm}
_MATMULS = {torch.matmul, _linalg.matmul, Tensor.matmul, Tensor.__matmul__, Tensor.__rmatmul__}
_SPLITS = {torch.tensor_split, Tensor.tensor_split}

_NO_MEMORY = "its data is not allocated", "Cannot access data pointer"
_ATTENTION = (
    "multi_head_attention_forward was called in eval mode without gradients, where an eager "
    "build may use a fused kernel that rounds differently. Run it after materialize_module."
)


def call_as_eager(func: Any, args: Any, kwargs: Kwargs, wrap: Wrap) -> Any:
    if func in _SPECTRAL or (func in _NORMS and _is_spectral_norm(func, args, kwargs)):
        tensors = list(tensors_in((args, kwargs)))
        needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if not needs_grad and not any(has_own_dispatch(type(tensor)) for tensor in tensors):
            return _run_on_values(func, args, kwargs, wrap)
    elif func in _SPARSE:
        with BareKernels():
            args, kwargs = substitute(Tensor, _shared_if_constant, (args, kwargs))
        with disable_dispatch_modes():
            return _call_with_clear_errors(func, args, kwargs)
    elif func in _MATMULS:
        args, kwargs = _with_equal_batches(args, kwargs)
    elif func in _SPLITS:  # reads its indices' memory directly
        args = args[0], *substitute(Tensor, lambda indices: indices.tolist(), args[1:])
    result = _call_with_clear_errors(func, args, kwargs)
    is_attention = func is F.multi_head_attention_forward
    if is_attention and not (kwargs.get("training", True) or result[0].requires_grad):
        return substitute(Tensor, lambda tensor: _unavailable_like(tensor, wrap), result)
    return result


def _call_with_clear_errors(func: Any, args: Any, kwargs: Kwargs) -> Any:
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if not any(phrase in str(error) for phrase in _NO_MEMORY):
            raise
        raise RuntimeError(
            f"{getattr(func, '__name__', func)} reads a tensor's memory directly, and a tensor "
            "that init_meta_context deferred has none. Run it after materialize_module."
        ) from error


def _shared_if_constant(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else real_value(tensor, shared=True)


def _is_spectral_norm(func: Any, args: Any, kwargs: Kwargs) -> bool:
    order = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p"))
    if func is _linalg.norm:  # whose order 2 is the ordinary length of a vector
        dim = args[2] if len(args) > 2 else kwargs.get("dim")
        dims = next(tensors_in((args, kwargs))).shape if dim is None else dim
        return not isinstance(dims, int) and len(dims) == 2 and order in (2, -2, "nuc")
    return order in ((2, -2, "nuc") if func is _linalg.matrix_norm else ("nuc",))


def _run_on_values(func: Any, args: Any, kwargs: Kwargs, wrap: Wrap) -> Any:
    kwargs = dict(kwargs)
    out = kwargs.pop("out", None)
    with BareKernels():
        is_deferred = any(map(cell_of, tensors_in((args, kwargs))))
        args, kwargs = substitute(Tensor, real_value, (args, kwargs))
    with disable_dispatch_modes(), DisableTorchFunction():
        result = func(*args, **kwargs)
    if is_deferred:
        with BareKernels():
            result = wrap(placeholder_for(result))
    return result if out is None else out.resize_(result.shape).copy_(result)


def _with_equal_batches(args: Any, kwargs: Kwargs) -> Any:
    """matmul broadcasts a batch of one on plain tensors, but squeezes it on subclasses."""
    factors = list(tensors_in((args, {**kwargs, "out": None})))
    if len(factors) != 2 or any(t.ndim != 3 or has_own_dispatch(type(t)) for t in factors):
        return args, kwargs
    for factor, other in factors, factors[::-1]:
        if len(factor) == 1 != len(other) and not factor.requires_grad:
            wide = factor.expand(len(other), -1, -1)
            return substitute(Tensor, lambda t: wide if t is factor else t, (args, kwargs))  # noqa: B023
    return args, kwargs


def _unavailable_like(tensor: Tensor, wrap: Wrap) -> Tensor:
    with BareKernels():
        layout = Layout.of(tensor)
        return wrap(placeholder(unavailable(_ATTENTION), layout, layout.end, device_of(tensor)))
