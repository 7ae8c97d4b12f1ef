"""DeferredTensor, and its counterpart for each subclass of Tensor or Parameter.

The functions that make a subclass instance bypass every hook that torch offers, and refuse a
tensor that already has a class. So they are replaced while a context is open, by versions that
differ only for deferred tensors.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._graph.placeholders import cell_of, placeholder_for
from .._internals import (
    IS_PARAM,
    BareKernels,
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    Op,
    TensorBase,
    disabled_torch_function,
    make_subclass,
)
from .._record.callers import module_name
from .._record.recorder import Recorder
from .._record.session import is_open, real_value
from .base import DeferredBase, eager_class, has_own_dispatch, make_deferred, set_class
from .dispatch import dispatch
from .eager_paths import call_as_eager
from .patching import TensorPatch

_PARAMETER_NEW = nn.Parameter.__new__.__code__


def as_deferred(placeholder: Tensor) -> Tensor:
    return make_deferred(DeferredTensor, placeholder)


def _dispatch_outside_context(func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    recorder = Recorder(as_deferred, in_context=False)
    try:
        return dispatch(recorder, contextlib.nullcontext(), func, args, kwargs or {})
    finally:
        recorder.settle()


class _InstanceDispatch:
    """torch asks the instance for ``__torch_dispatch__``. Libraries ask the class, to learn
    whether a tensor is an ordinary one, and must get the answer of an eager build."""

    def __get__(self, instance: Tensor | None, owner: type) -> Any:
        return Tensor.__torch_dispatch__ if instance is None else _dispatch_outside_context


class DeferredTensor(DeferredBase):
    """A tensor with a real device and layout, whose values are recorded but not yet computed."""

    __torch_dispatch__ = _InstanceDispatch()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Gives each class the ``__torch_function__`` calls that it would get in an eager build."""
        overriding = tuple(filter(overrides_functions, types))
        if overrides_functions(cls):
            eager_types = tuple(map(eager_class, overriding))
            with replaced_constructors():
                return eager_class(cls).__torch_function__(func, eager_types, args, kwargs or {})
        if overriding:
            return NotImplemented
        with DisableTorchFunctionSubclass():
            return call_as_eager(func, args, kwargs or {}, as_deferred)

    def as_subclass(self: Tensor, cls: Any) -> Any:
        if cell_of(self) is None:
            return TensorBase.as_subclass(self, eager_class(cls))
        with DisableTorchFunction():
            return _with_class(torch.ops.aten.alias.default(self), cls)

    @property
    def data(self: Tensor) -> Tensor:
        return cast(Tensor, TensorBase.data.__get__(self))

    @data.setter
    def data(self: Tensor, value: Tensor) -> None:
        """A real tensor never takes a placeholder's storage, and a deferred one keeps a cell."""
        if isinstance(value, Tensor) and cell_of(value) and not isinstance(self, DeferredTensor):
            value = real_value(value, shared=True)
        TensorBase.data.__set__(self, value)
        reattach_cell(self)

    # nn.Parameter treats a subclass like ours as foreign: it checks that detach() keeps the class,
    # and sets a flag. These two make it give what it gives in an eager build.

    def detach(self) -> Tensor:
        detached = super().detach()
        if sys._getframe(1).f_code is _PARAMETER_NEW and eager_class(type(self)) is nn.Parameter:
            set_class(detached, type(self))
        return detached

    def __setattr__(self, name: str, value: Any) -> None:
        if name == IS_PARAM and eager_class(type(self)) in (Tensor, nn.Parameter):
            caller = sys._getframe(1)
            if caller.f_code is _PARAMETER_NEW:
                return set_class(self, deferred_class(caller.f_locals["cls"]))
        # A lazy parameter changes its class and stays deferred; swap_tensors moves the storage too.
        if name == "__class__" and module_name(sys._getframe(1)) != torch.utils.__name__:
            value = deferred_class(value)
        super().__setattr__(name, value)


@functools.cache
def deferred_class(kind: type[Tensor]) -> type[Tensor]:
    """The class of a deferred tensor that would be a ``kind`` in an eager build."""
    if issubclass(kind, DeferredTensor):
        return kind
    if kind is Tensor:
        return DeferredTensor

    def construct(_: type, *args: Any, **kwargs: Any) -> Tensor:
        with replaced_constructors():
            tensor = kind.__new__(kind, *args, **kwargs)
        if type(tensor) is kind:  # made from real data, so Python will not initialise it
            tensor.__init__(*args, **kwargs)  # type: ignore[misc]
        return tensor

    # Its own methods may make instances too, and may be called after the context has closed.
    methods = {
        name: replaced_constructors()(method)
        for base in kind.__mro__[: kind.__mro__.index(Tensor)]
        for name, method in vars(base).items()
        if inspect.isfunction(method) and getattr(kind, name) is method
    }
    namespace = {
        **methods,
        "__fewbits__": {**getattr(kind, "__fewbits__", {}), "stands_for": kind},
        "__new__": construct,
        "__torch_function__": vars(DeferredTensor)["__torch_function__"],
        "__reduce_ex__": DeferredTensor.__reduce_ex__,
        "__module__": __name__,
    }
    name = f"Deferred{kind.__name__}"
    # The class's own methods come first, and reach ours where they would reach Tensor's.
    derived: Any = type(kind)(name, (kind, DeferredTensor), namespace)  # type: ignore[misc]
    return derived  # type: ignore[no-any-return]


@functools.cache
def overrides_functions(kind: type[Tensor]) -> bool:
    kind = eager_class(kind)
    return kind is not Tensor and kind.__torch_function__ is not disabled_torch_function


def _make_subclass(cls: Any, data: Tensor, *args: Any, **kwargs: Any) -> Any:
    if cell_of(data) is None or has_own_dispatch(cls):
        real = data if cell_of(data) is None else real_value(data, shared=True)
        return make_subclass(eager_class(cls), real, *args, **kwargs)
    with BareKernels():
        return make_deferred(deferred_class(cls), data, *args, **kwargs)


def _with_class(fresh: Tensor, cls: Any) -> Tensor:
    if has_own_dispatch(cls):
        return _make_subclass(cls, fresh)  # type: ignore[no-any-return]
    set_class(fresh, eager_class(cls) if cell_of(fresh) is None else deferred_class(cls))
    return fresh


def _new(cls: Any, *args: Any, **kwargs: Any) -> Any:
    involved = is_open() or any(isinstance(arg, DeferredTensor) for arg in args)
    if cls is Tensor or not involved:
        return TensorBase.__new__(cls, *args, **kwargs)
    return _with_class(TensorBase.__new__(Tensor, *args, **kwargs), cls)


def reattach_cell(tensor: Tensor) -> None:
    """Gives a cell back to a deferred tensor whose storage ``.data =`` replaced with a real one."""
    if isinstance(tensor, DeferredTensor) and cell_of(tensor) is None:
        with BareKernels():
            TensorBase.data.__set__(tensor, as_deferred(placeholder_for(tensor, shared=True)))


replaced_constructors = TensorPatch(
    _make_subclass=staticmethod(_make_subclass),
    __new__=staticmethod(_new),
    as_subclass=DeferredTensor.as_subclass,
    data=property(TensorBase.data.__get__, vars(DeferredTensor)["data"].fset),
).applied
