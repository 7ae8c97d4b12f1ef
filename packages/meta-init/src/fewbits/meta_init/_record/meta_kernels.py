"""Predicts the shapes, strides and dtypes of an op's results without running it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._graph.memory import CPU, META, Layout, allocate, device_of
from .._internals import Op, allowing_dynamo_import, call_kernel
from .operators import Kwargs, aten, substitute, tensors_in, traits_of

_SHORT_RANGE = 1 << 18


def result_device(kwargs: Kwargs, tensors: list[Tensor]) -> torch.device:
    device: torch.device | None = kwargs.get("device")
    if device is None:
        return next((found for found in map(device_of, tensors) if found != CPU), CPU)
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    return torch.empty(0, device=device).device  # "cuda" means the current one


def on_meta(tensor: Tensor) -> Tensor:
    layout = Layout.of(tensor)
    return layout.over(allocate(layout.end, META))


def is_predictable(op: Op, args: Any) -> bool:
    """Whether the meta kernel gives the real strides. Draws and reductions depend on them."""
    if _is_plain_pointwise(op, args):
        return True
    return traits_of(op).is_predictable and not _is_short_range(op, args)


def _is_plain_pointwise(op: Op, args: Any) -> bool:
    """Whether it is pointwise, and its result either keeps its strides or is contiguous."""
    if not traits_of(op).is_pointwise:
        return False
    return bool(traits_of(op).written) or all(map(_is_row_major, tensors_in(args)))


def _is_short_range(op: Op, args: Any) -> bool:
    """A short range takes microseconds to compute, while its meta kernel imports sympy."""
    if op is aten.linspace.default:
        return bool(args[2] <= _SHORT_RANGE)
    if op.overloadpacket is not aten.arange:
        return False
    start, end, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    return bool(abs(end - start) <= _SHORT_RANGE * abs(step))


def _is_row_major(tensor: Tensor) -> bool:
    steps = zip(tensor.stride(), tensor.shape, strict=True)
    strides = [stride for stride, size in steps if size > 1]
    return strides == sorted(strides, reverse=True)


def predict(op: Op, args: Any, kwargs: Kwargs) -> tuple[Any, list[Tensor]]:
    """Returns what the op gave on meta tensors, and those tensors."""
    args, kwargs = substitute(Tensor, on_meta, (args, kwargs))
    given = list(tensors_in((args, kwargs)))
    if _is_plain_pointwise(op, args):
        return _predict_pointwise(op, args, kwargs, given), given
    if traits_of(op).takes_device:
        kwargs["device"] = META
        kwargs.pop("pin_memory", None)
    if op is aten.empty_like.default:  # its meta kernel, in Python, orders strides differently
        return call_kernel(op, "CompositeExplicitAutograd", *args, **kwargs), given
    with allowing_dynamo_import():
        return op(*args, **kwargs), given


def _predict_pointwise(op: Op, args: Any, kwargs: Kwargs, given: list[Tensor]) -> Any:
    """Asks the real kernel about one element. The meta kernels first import torch's compiler."""

    def one_element(tensor: Tensor) -> Tensor:
        return torch.ones([1] * tensor.ndim, dtype=tensor.dtype, device=CPU)

    shape = torch.broadcast_tensors(*given)[0].shape
    small_args, small_kwargs = substitute(Tensor, one_element, (args, kwargs))
    small = op(*small_args, **small_kwargs)
    if not traits_of(op).written:
        return substitute(Tensor, lambda t: torch.empty(shape, dtype=t.dtype, device=META), small)
    if shape != given[0].shape:
        raise ValueError("the result does not fit")  # the caller lets the real kernel raise
    return given[0]


# torch itself makes these as an allocation and a fill, and a fill can be given our generator.
# Each maps to those two ops, and to how many of its first arguments are the fill's.
SEPARATE_DRAWS = {
    getattr(packet, overload): (allocation, fill, 0)
    for packet, allocation, fill in [
        (aten.rand, aten.empty.memory_format, aten.uniform_.default),
        (aten.randn, aten.empty.memory_format, aten.normal_.default),
        (aten.rand_like, aten.empty_like.default, aten.uniform_.default),
        (aten.randn_like, aten.empty_like.default, aten.normal_.default),
    ]
    for overload in ("default", "generator")
    if overload in packet.overloads()
}
SEPARATE_DRAWS[aten.normal.float_float] = aten.empty.memory_format, aten.normal_.default, 2
