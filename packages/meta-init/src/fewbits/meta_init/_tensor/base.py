"""The part of DeferredTensor that needs no dispatch: its device, its values and its copies."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, cast

import torch
from torch import Tensor, UntypedStorage, nn

from .._graph.memory import META, Layout, device_of
from .._graph.placeholders import cell_of, placeholder_storage
from .._graph.steps import Cell
from .._internals import BareKernels, DisableTorchFunction, TensorBase, make_subclass, slot_names
from .._record.callers import is_model_code, module_name
from .._record.session import real_value


def has_own_dispatch(kind: type[Tensor]) -> bool:
    """True for DTensor and other wrapper subclasses, and false for deferred tensors."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def eager_class(kind: type[Tensor]) -> type[Tensor]:
    """The class that the tensor would have in an eager build."""
    return kind.__fewbits__["stands_for"] if issubclass(kind, DeferredBase) else kind


def make_deferred(kind: type[Tensor], data: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """``dispatch_layout`` makes native code call ``layout_for``, which stops TorchScript."""
    return cast(Tensor, make_subclass(kind, data, *args, dispatch_layout=True, **kwargs))


def set_class(tensor: Tensor, kind: type) -> None:
    try:
        object.__setattr__(tensor, "__class__", kind)
    except TypeError as error:
        raise TypeError(
            f"init_meta_context: {kind.__name__} has __slots__, so a deferred tensor can become "
            "one only through torch.Tensor._make_subclass."
        ) from error


def _device_property(name: str, as_meta: object) -> Any:
    def get(self: Tensor) -> Any:
        if cell_of(self) is not None and not is_model_code(sys._getframe(1)):
            return as_meta
        with DisableTorchFunction():
            return getattr(TensorBase, name).__get__(self)

    return property(get)


def _on_value(name: str, *, shares_memory: bool = False) -> Callable[..., Any]:
    """Computes the values for a method that reads memory without going through the dispatcher."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        value = real_value(self, shared=shares_memory)
        with BareKernels():
            return getattr(value.requires_grad_(self.requires_grad), name)(*args, **kwargs)

    return method


def needs_memory(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} needs the memory of a tensor that init_meta_context deferred. "
        "Call materialize_module on its module first."
    )


class DeferredBase(Tensor):
    """Never instantiated. The modules that DeferredTensor depends on recognise it by this class."""

    # "stands_for" is the class of the eager tensor. ``deferred_class`` overrides it.
    __fewbits__: ClassVar[dict[str, Any]] = {"stands_for": Tensor}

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
        if eager_class(type(self)) not in (Tensor, nn.Parameter):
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
                memo[cell] = placeholder_storage(Cell(cell.version, cell.nbytes, device_of(self)))
            values = Layout.of(self).over(memo[cell])
            clone = memo[id(self)] = make_deferred(type(self), values, self.requires_grad)
        clone.grad = copy.deepcopy(self.grad, memo)
        vars(clone).update(copy.deepcopy(vars(self), memo))
        for slot in slots_of(self):
            setattr(clone, slot, copy.deepcopy(getattr(self, slot), memo))
        return clone


def slots_of(tensor: Tensor) -> list[str]:
    return [name for name in slot_names(type(tensor)) if hasattr(tensor, name)]
