"""DeferredTensor: a tensor with a real device and layout, whose storage has a record but no bytes.

The record hangs on the storage, so views, ``.data =`` and ties need no bookkeeping of ours.
"""

from __future__ import annotations

import copy
import copyreg
import functools
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, cast

import torch
from torch import Tensor, UntypedStorage, nn

from .._graph.memory import META, BareKernels, Layout, device_of, storage_of
from .._graph.steps import Cell, Version, constant
from .._record.callers import is_model_code, module_name

_C: Any = torch._C
_BASE: Any = _C.TensorBase
_PARAMETER_NEW = nn.Parameter.__new__.__code__


def cell_of(tensor: Tensor) -> Cell | None:
    """Goes by the storage and not the class, which ``.data =`` does not carry along."""
    with _C.DisableTorchFunction():
        return getattr(storage_of(tensor), "cell", None) if _C._has_storage(tensor) else None


class _Hollow(Tensor):
    """Only a class with its own dispatch can be given a storage without memory."""

    __torch_dispatch__ = None  # type: ignore[assignment]


def hollow_storage(cell: Cell) -> UntypedStorage:
    holder = _BASE._make_wrapper_subclass(
        _Hollow, (cell.nbytes,), dtype=torch.uint8, device=cell.device
    )
    _C._set_throw_on_mutable_data_ptr(holder)
    _handover_guard()
    storage = storage_of(holder)
    storage.cell = cell  # type: ignore[attr-defined]
    return storage


def as_deferred(hollow: Tensor) -> Tensor:
    """Wraps a plain tensor over a hollow storage, which no kernel may be given."""
    return make_deferred(DeferredTensor, hollow)


def make_deferred(kind: type[Tensor], hollow: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Native code asks us for such a tensor's layout, which is where TorchScript is stopped."""
    return cast(Tensor, _BASE._make_subclass(kind, hollow, *args, dispatch_layout=True, **kwargs))


def defer(contents: Version | UntypedStorage, layout: Layout, nbytes: int, device: Any) -> Tensor:
    return as_deferred(layout.over(hollow_storage(Cell(contents, nbytes, device))))


def defer_value(real: Tensor) -> Tensor:
    """Takes over the memory of a tensor that nobody else holds."""
    storage = storage_of(real)
    return defer(constant(storage), Layout.of(real), storage.nbytes(), storage.device)


def resident(real: Tensor) -> Tensor:
    """A deferred tensor that shares a real one's memory."""
    storage = storage_of(real)
    return defer(storage, Layout.of(real), storage.nbytes(), storage.device)


def set_class(tensor: Tensor, kind: type) -> None:
    try:
        object.__setattr__(tensor, "__class__", kind)
    except TypeError as error:
        raise TypeError(
            f"init_meta_context: {kind.__name__} has __slots__, so a deferred tensor can become "
            "one only through torch.Tensor._make_subclass."
        ) from error


def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


@functools.cache
def _context() -> Any:
    from .. import _context  # which imports this module

    return _context


@functools.cache
def _subclasses() -> Any:
    from . import deferred  # which imports this module

    return deferred


@functools.cache
def _handover_guard() -> object:
    from . import native_reads  # which imports this module

    return native_reads.guard_handovers()


def _device_property(name: str, as_meta: object) -> Any:
    def get(self: Tensor) -> Any:
        if cell_of(self) is not None and not is_model_code(sys._getframe(1)):
            return as_meta
        with _C.DisableTorchFunction():
            return getattr(_BASE, name).__get__(self)

    return property(get)


def _on_value(name: str, *, shares_memory: bool = False) -> Callable[..., Any]:
    """A method that reads memory behind the dispatcher's back."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        with BareKernels():
            value = _context().real_value(self, shared=shares_memory)
            return getattr(value.requires_grad_(self.requires_grad), name)(*args, **kwargs)

    return method


def needs_memory(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} needs the memory of a tensor that init_meta_context deferred. "
        "Call materialize_module on its module first."
    )


class _InstanceDispatch:
    """torch asks the instance for ``__torch_dispatch__``. Libraries ask the class, to learn
    whether a tensor is an ordinary one, and must get the answer of an eager build."""

    def __get__(self, instance: Tensor | None, owner: type) -> Any:
        return Tensor.__torch_dispatch__ if instance is None else _context().dispatch_outside


class DeferredTensor(Tensor):
    # What the tensor would be in an eager build. _subclasses.py derives a class for each.
    _eager_class: type[Tensor] = Tensor
    __fewbits__: ClassVar[dict[str, Any]] = {"stands_for": Tensor}

    __torch_dispatch__ = _InstanceDispatch()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _subclasses().call_function(cls._eager_class, func, types, args, kwargs or {})

    device = _device_property("device", META)
    is_meta = _device_property("is_meta", True)
    is_cpu = _device_property("is_cpu", False)
    is_cuda = _device_property("is_cuda", False)
    layout = torch.strided

    item = _on_value("item")
    tolist = _on_value("tolist")
    __bool__ = _on_value("__bool__")
    __int__ = _on_value("__int__")
    __index__ = _on_value("__index__")
    __float__ = _on_value("__float__")
    __complex__ = _on_value("__complex__")
    numpy = _on_value("numpy", shares_memory=True)
    __dlpack__ = _on_value("__dlpack__", shares_memory=True)

    def apply_(self, callable: Any) -> Tensor:
        _on_value("apply_", shares_memory=True)(self, callable)
        return self

    def data_ptr(self) -> int:
        # An RNN takes equal pointers as a sign to leave its weights unflattened.
        if cell_of(self) is not None and module_name(sys._getframe(1)) == nn.RNN.__module__:
            return 0
        self._require_memory("data_ptr()")
        return super().data_ptr()

    if hasattr(Tensor, "const_data_ptr"):
        const_data_ptr = data_ptr

    def untyped_storage(self) -> UntypedStorage:
        self._require_memory("untyped_storage()")
        return super().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise needs_memory("Saving or pickling")

    def _require_memory(self, what: str) -> None:
        if cell_of(self) is not None:
            raise needs_memory(what)

    def __repr__(self) -> str:  # type: ignore[override]
        size = tuple(self.shape)
        return f"tensor(..., device='meta', size={size}, dtype={self.dtype}, deferred=True)"

    def __format__(self, format_spec: str) -> str:
        return (
            format(self.item(), format_spec) if self.ndim == 0 else format(str(self), format_spec)
        )

    def __copy__(self) -> Tensor:
        if self._eager_class not in (Tensor, nn.Parameter):
            raise needs_memory(f"copy.copy of a {type(self).__name__}")
        with BareKernels():
            twin = make_deferred(type(self), self, self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        cell = cell_of(self)
        if cell is None or not self.is_leaf:
            return cast(Tensor, super().__deepcopy__(memo))  # type: ignore[no-untyped-call]
        with BareKernels():
            # As in torch, views of one storage are copied into views of one storage.
            if cell not in memo:
                memo[cell] = hollow_storage(Cell(cell.version, cell.nbytes, device_of(self)))
            clone = memo[id(self)] = as_deferred(Layout.of(self).over(memo[cell]))
            clone.requires_grad_(self.requires_grad)
        set_class(clone, type(self))
        clone.grad = copy.deepcopy(self.grad, memo)
        vars(clone).update(copy.deepcopy(vars(self), memo))
        for slot in slots_of(self):
            setattr(clone, slot, copy.deepcopy(getattr(self, slot), memo))
        return clone

    def as_subclass(self, cls: Any) -> Any:
        return _subclasses().as_subclass(self, cls)

    @property
    def data(self) -> Tensor:
        return cast(Tensor, _BASE.data.__get__(self))

    @data.setter
    def data(self, value: Tensor) -> None:
        _subclasses().set_data(self, value)

    # nn.Parameter treats a subclass like ours as foreign: it checks that detach() keeps the class,
    # and sets a flag. These two make it give what it gives in an eager build.

    def detach(self) -> Tensor:
        detached = super().detach()
        if sys._getframe(1).f_code is _PARAMETER_NEW and self._eager_class is nn.Parameter:
            set_class(detached, type(self))
        return detached

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_param" and self._eager_class in (Tensor, nn.Parameter):
            caller = sys._getframe(1)
            if caller.f_code is _PARAMETER_NEW:
                return set_class(self, _subclasses().deferred_class(caller.f_locals["cls"]))
        # A lazy parameter changes its class and stays deferred; swap_tensors moves the storage too.
        if name == "__class__" and module_name(sys._getframe(1)) != torch.utils.__name__:
            value = _subclasses().deferred_class(value)
        super().__setattr__(name, value)


def slots_of(tensor: Tensor) -> list[str]:
    names = copyreg._slotnames(type(tensor))  # type: ignore[attr-defined]
    return [name for name in names if hasattr(tensor, name)]
