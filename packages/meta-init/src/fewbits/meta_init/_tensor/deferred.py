"""Lets a deferred tensor be an instance of any subclass of Tensor or Parameter.

The functions that make a subclass instance bypass every hook that torch offers, and refuse a
tensor that already has a class. So they are replaced while a context is open, by versions that
differ only for deferred tensors.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _context
from .._graph.memory import BareKernels
from .._record.callers import module_name
from .base import DeferredTensor, cell_of, has_own_dispatch, make_deferred, resident, set_class
from .eager_paths import call_as_eager

_C: Any = torch._C
_BASE: Any = _C.TensorBase


def eager_class(kind: type[Tensor]) -> type[Tensor]:
    return kind._eager_class if issubclass(kind, DeferredTensor) else kind


@functools.cache
def deferred_class(kind: type[Tensor]) -> type[Tensor]:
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
        "_eager_class": kind,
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
    return kind is not Tensor and kind.__torch_function__ is not _C._disabled_torch_function_impl


def call_function(kind: type[Tensor], func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Gives each class the ``__torch_function__`` calls that it would get in an eager build."""
    eager_types = tuple(filter(overrides_functions, map(eager_class, types)))
    if overrides_functions(kind):
        with replaced_constructors():
            return kind.__torch_function__(func, eager_types, args, kwargs)
    if eager_types:
        return NotImplemented
    with _C.DisableTorchFunctionSubclass():
        return call_as_eager(func, args, kwargs)


def _shared_value(tensor: Tensor) -> Tensor:
    with BareKernels():
        return _context.real_value(tensor, shared=True)


def _make_subclass(cls: Any, data: Tensor, *args: Any, **kwargs: Any) -> Any:
    if cell_of(data) is None or has_own_dispatch(cls):
        real = data if cell_of(data) is None else _shared_value(data)
        return _BASE._make_subclass(eager_class(cls), real, *args, **kwargs)
    with BareKernels():
        return make_deferred(deferred_class(cls), data, *args, **kwargs)


def _reclassed(fresh: Tensor, cls: Any) -> Tensor:
    if has_own_dispatch(cls):
        return _make_subclass(cls, fresh)  # type: ignore[no-any-return]
    set_class(fresh, eager_class(cls) if cell_of(fresh) is None else deferred_class(cls))
    return fresh


def as_subclass(self: Tensor, cls: Any) -> Any:
    if cell_of(self) is None:
        return _BASE.as_subclass(self, eager_class(cls))
    with _C.DisableTorchFunction():
        return _reclassed(torch.ops.aten.alias.default(self), cls)


def _new(cls: Any, *args: Any, **kwargs: Any) -> Any:
    involved = _context.is_open() or any(isinstance(arg, DeferredTensor) for arg in args)
    if cls is Tensor or not involved:
        return _BASE.__new__(cls, *args, **kwargs)
    return _reclassed(_BASE.__new__(Tensor, *args, **kwargs), cls)


def set_data(self: Tensor, value: Tensor) -> None:
    """Never lets a real tensor take a hollow storage, nor a deferred one lose its record."""
    if isinstance(value, Tensor) and cell_of(value) and not isinstance(self, DeferredTensor):
        value = _shared_value(value)
    _BASE.data.__set__(self, value)
    regain_record(self)


def regain_record(tensor: Tensor) -> None:
    """Gives a resident cell to a deferred tensor that was pointed at real memory."""
    if isinstance(tensor, DeferredTensor) and cell_of(tensor) is None:
        with BareKernels():
            _BASE.data.__set__(tensor, resident(tensor))


class _Replacement:
    """Hides from torch's compiler, which keeps tables of Tensor's methods for good."""

    def __init__(self, name: str, ours: Any) -> None:
        self._ours, self._original = ours, vars(_BASE)[name]
        if name == "__new__":
            self._original = staticmethod(self._original)

    def __get__(self, instance: Tensor | None, owner: type) -> Any:
        hidden = instance is None and module_name(sys._getframe(1)).startswith(_TABULATORS)
        return (self._original if hidden else self._ours).__get__(instance, owner)


class _DataReplacement(_Replacement):
    def __set__(self, instance: Tensor, value: Tensor) -> None:
        set_data(instance, value)


_TABULATORS = "torch._dynamo", "torch.overrides"
_REPLACEMENTS = {
    "_make_subclass": _Replacement("_make_subclass", staticmethod(_make_subclass)),
    "as_subclass": _Replacement("as_subclass", as_subclass),
    "__new__": _Replacement("__new__", staticmethod(_new)),
    "data": _DataReplacement("data", property(_BASE.data.__get__, set_data)),
}
_lock = threading.Lock()
_users = 0


@contextlib.contextmanager
def replaced_constructors() -> Iterator[None]:
    global _users
    with _lock:
        _users += 1
        if _users == 1:
            for name, replacement in _REPLACEMENTS.items():
                setattr(Tensor, name, replacement)
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                for name in _REPLACEMENTS:
                    delattr(Tensor, name)  # Tensor inherits all four
