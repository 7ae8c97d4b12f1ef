"""DTypeInvariantTensor: a tensor that refuses to be cast."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ._internals import IS_PARAM, ROLE_ATTRIBUTES, AdmitWhenCompiled, leaf_of_class
from ._subclass import StoredSubclass, has_own_dispatch

# nanotron's users compare both messages exactly, so neither may name a way out.
_CANNOT_CHANGE = "Cannot change the type of an DTypeInvariantTensor"
_CANNOT_CONVERT = "Cannot convert the type of an DTypeInvariantTensor to {}"


def as_invariant(tensor: Tensor) -> Tensor:
    """The same memory and autograd history, in the class that refuses casts."""
    if isinstance(tensor, DTypeInvariantTensor):
        return tensor
    if tensor.requires_grad:
        return tensor.as_subclass(DTypeInvariantTensor)
    return leaf_of_class(DTypeInvariantTensor, tensor)


def castable(tensor: Tensor) -> Tensor:
    """The same memory, in a class that allows casts."""
    return Tensor.detach(tensor) if isinstance(tensor, DTypeInvariantTensor) else tensor


def _raising_cast(target: str) -> Any:
    def refuse(self: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(_CANNOT_CONVERT.format(target))

    return refuse


def _keeping_class(method: Callable[..., Tensor]) -> Any:
    def call(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return as_invariant(method(self, *args, **kwargs))

    return call


def _names_a_dtype(argument: object) -> bool:
    # torch also takes the Python types float, int, bool and complex as dtypes.
    return isinstance(argument, (torch.dtype, Tensor, type))


class DTypeInvariantTensor(StoredSubclass):
    """A tensor whose values and device can change, but not its dtype. Shares ``tensor``'s memory.

    Every cast raises RuntimeError, even one to its own dtype. Moves, ``clone`` and ``detach`` give
    invariant tensors; arithmetic, views and ``.data`` give plain ones. A parameter or an
    ``nn.Buffer`` stays one when it is wrapped.
    """

    __tensor_flatten__ = AdmitWhenCompiled()

    def __new__(cls, tensor: Tensor) -> DTypeInvariantTensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"DTypeInvariantTensor wraps a tensor, not {type(tensor).__name__}.")
        # A tensor whose construction is deferred names the class that it stands for.
        kind = getattr(type(tensor), "__fewbits__", {}).get("stands_for", type(tensor))
        is_custom = issubclass(kind, nn.Parameter) and kind.__module__ != nn.Parameter.__module__
        if is_custom or has_own_dispatch(tensor) or nn.parameter.is_lazy(tensor):
            raise TypeError(
                f"DTypeInvariantTensor wraps a plain tensor, and a {kind.__name__} would lose its "
                "class. Wrap the values first, or protect it with guard(module, name)."
            )
        is_parameter = isinstance(tensor, nn.Parameter)
        if tensor.requires_grad and not is_parameter:
            self = tensor.as_subclass(cls)
        else:
            self = leaf_of_class(cls, tensor, tensor.requires_grad)
        vars(self).update({k: v for k, v in vars(tensor).items() if k in ROLE_ATTRIBUTES})
        if is_parameter:
            vars(self)[IS_PARAM] = True
        return self

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        if any(_names_a_dtype(argument) for argument in (*args, *kwargs.values())):
            raise RuntimeError(_CANNOT_CHANGE)
        return as_invariant(Tensor.to(self, *args, **kwargs))

    def type(self, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is not None:
            raise RuntimeError(_CANNOT_CHANGE)
        return Tensor.type(self)

    def type_as(self, other: Tensor) -> NoReturn:
        raise RuntimeError(_CANNOT_CHANGE)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" and isinstance(value, Tensor) and value.dtype != self.dtype:
            raise RuntimeError(_CANNOT_CHANGE)
        super().__setattr__(name, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DTypeInvariantTensor({self.as_subclass(Tensor)!r})"

    def __format__(self, format_spec: str) -> str:
        return format(castable(self), format_spec) if format_spec else repr(self)

    clone = _keeping_class(Tensor.clone)
    contiguous = _keeping_class(Tensor.contiguous)
    cpu = _keeping_class(Tensor.cpu)
    cuda = _keeping_class(Tensor.cuda)
    detach = _keeping_class(Tensor.detach)
    pin_memory = _keeping_class(Tensor.pin_memory)
    xpu = _keeping_class(Tensor.xpu)

    bfloat16 = _raising_cast("bfloat16")
    bool = _raising_cast("bool")
    byte = _raising_cast("byte")
    cdouble = _raising_cast("cdouble")
    cfloat = _raising_cast("cfloat")
    chalf = _raising_cast("chalf")
    char = _raising_cast("char")
    double = _raising_cast("double")
    float = _raising_cast("float")
    half = _raising_cast("half")
    int = _raising_cast("int")
    long = _raising_cast("long")
    short = _raising_cast("short")


torch.serialization.add_safe_globals([DTypeInvariantTensor])
