"""Tensors that can be read like any other and never written."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._internals import (
    has_compatible_shallow_copy_type,
    no_subclass_torch_function,
    tree_map_only,
    without_spare_key,
    written_arguments,
)
from .memory import NO_MEMORY, make_wrapper, no_memory

Kwargs = dict[str, Any]

# These take the address of the values, which a wrapper does not have.
_NEED_VALUES = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_LAYOUT, _STRIDES = torch.ops.prim.layout.default, torch.ops.aten.stride.default
_STRIDE_QUERIES = {
    getattr(packet, overload)
    for name in (
        *("stride", "sym_stride", "is_contiguous", "sym_is_contiguous"),
        *("is_strides_like_format", "is_non_overlapping_and_dense"),
    )
    if (packet := getattr(torch.ops.aten, name, None))  # older torch lacks sym_is_contiguous
    for overload in packet.overloads()
}
# Results that depend on the caller, by function. _frameworks/call_stack.py fills and explains it.
WORKAROUNDS: dict[Any, Callable[..., Any]] = {}


def refuse_write(operation: object) -> RuntimeError:
    return RuntimeError(
        f"{operation} would write to a quantized tensor, which is read-only. Change the result of "
        "dequantize() and quantize it again, or call dequantize_model() first."
    )


def workaround(key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The result that the current caller needs, or NotImplemented if it is the ordinary one."""
    handler = WORKAROUNDS.get(key)
    return NotImplemented if handler is None else handler(*args, **kwargs)


class ReadOnlyTensor(Tensor):
    """A wrapper whose values exist only when an op asks for them."""

    def _values_for_reading(self) -> Tensor:
        raise NotImplementedError

    def _take_data(self, other: object) -> None:
        raise refuse_write("Assigning to .data")

    def _packed_form(self) -> Tensor:
        return self

    def _parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.__tensor_flatten__()[0]]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        raise NotImplementedError

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes that it holds, which is less than ``numel() * element_size()`` if packed."""
        return sum(part.nbytes for part in self._parts())

    def data_ptr(self) -> int:
        """Raises, except for callers that never follow the address."""
        address: int = workaround("data_ptr", self)
        if address is not NotImplemented:
            return address
        if self.is_meta:
            return 0
        raise no_memory("data_ptr")

    if hasattr(Tensor, "const_data_ptr"):  # not in older torch
        const_data_ptr = data_ptr

    def _refuse_outside_torch(self, operation: str) -> None:
        if not (self.is_meta or workaround("storage") is True):
            raise no_memory(operation)

    def untyped_storage(self) -> torch.UntypedStorage:
        self._refuse_outside_torch("untyped_storage")
        return super().untyped_storage()

    def storage(self) -> Any:
        self._refuse_outside_torch("storage")
        return super().storage()  # type: ignore[no-untyped-call]

    @property
    def __cuda_array_interface__(self) -> Any:
        raise AttributeError(NO_MEMORY)

    def _use_count(self) -> int:
        """Lets ``Module.to`` swap a frozen weight that a view or a graph still refers to.

        Those keep the old codes and scales, as a plain weight's views keep its old memory.
        """
        workaround("swap", self)
        return super()._use_count() if self.requires_grad else 1  # type: ignore[misc]

    def share_memory_(self) -> ReadOnlyTensor:
        for part in self._parts():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self._parts())

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Kwargs | None = None
    ) -> Any:
        is_traced = torch.compiler.is_compiling()
        result = NotImplemented if is_traced else workaround(func, *args, **kwargs or {})
        if result is not NotImplemented:
            return result
        if func in _NEED_VALUES or (func is Tensor.__format__ and args[0].ndim == 0):
            values = func(args[0]._values_for_reading().clone(), *args[1:], **kwargs or {})
            if func is Tensor.numpy:
                values.flags.writeable = False
            return values
        if func == _SET_DATA:
            return None if args[0] is args[1] else args[0]._take_data(args[1])
        if func is has_compatible_shallow_copy_type:
            with no_subclass_torch_function(), without_spare_key():  # Module.to only asks
                return func(*args, **kwargs or {})
        if func is Tensor.apply_:
            raise refuse_write("apply_")
        with no_subclass_torch_function():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func is _LAYOUT:
            workaround("layout")
            return torch.strided
        if func in _STRIDE_QUERIES:
            if func is _STRIDES:
                workaround("strides")
            return None  # torch then answers from the wrapper's own strides
        if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            # A view shares its base's version counter, which an inference tensor cannot take.
            with torch.inference_mode(False), torch.no_grad():
                return cls._run(func, args, kwargs or {})
        return cls._run(func, args, kwargs or {})

    @classmethod
    def _run(cls, func: Any, args: Any, kwargs: Kwargs) -> Any:
        written = written_arguments(func, args, kwargs)
        if any(isinstance(target, ReadOnlyTensor) for target in written):
            raise refuse_write(func)
        args, kwargs = tree_map_only(
            ReadOnlyTensor, lambda tensor: tensor._values_for_reading(), (args, kwargs)
        )
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, DequantizedView, result) if func.is_view else result


class DequantizedView(ReadOnlyTensor):
    """A view of a quantized tensor. It holds a copy, so a write to it would be silently lost."""

    _dense: Tensor

    def __new__(cls, dense: Tensor) -> DequantizedView:
        self = make_wrapper(
            cls,
            dense.shape,
            dense.stride(),
            dense.storage_offset(),
            dtype=dense.dtype,
            device=dense.device,
        )
        self._dense = dense
        return self

    def _values_for_reading(self) -> Tensor:
        return self._dense

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_dense"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> DequantizedView:
        return DequantizedView(inner["_dense"])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._dense.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._dense.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._dense)
