"""QuantizedParameter."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fewbits.kernels import Scheme

from .._frameworks.call_stack import weight_being_replaced
from .._tensor.matmul import KERNEL_DTYPES
from .._validation import check_version, is_dense, is_shape, prefix_errors
from .config import QuantizationConfig
from .layout import Layout, group_scheme
from .quantizer import FP_Quantize

FORMAT_VERSION = 1
_SETTINGS = {field.name for field in dataclasses.fields(QuantizationConfig)}


def compute_device() -> torch.device:
    """The accelerator, or the CPU where there is none."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


class QuantizedParameter(nn.Parameter):
    """A frozen parameter that packs itself, as flat bytes, when it is on the compute device.

    That happens at construction if the data is there in the config's ``source_dtype``, and
    otherwise when it is moved there. Data in another dtype is refused at that move.
    """

    __fewbits__: ClassVar[dict[str, Any]] = {"packed": True}

    # Hugging Face clones by passing __dict__ to the constructor: these two, and its private marks.
    quantization_config: QuantizationConfig
    quantizer: FP_Quantize

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = False,
        quantization_config: QuantizationConfig | None = None,
        quantizer: FP_Quantize | None = None,
        **marks: Any,
    ) -> QuantizedParameter:
        if unknown := [name for name in marks if not name.startswith("_")]:
            raise TypeError(f"QuantizedParameter got an unexpected argument {unknown[0]!r}.")
        if quantizer is None and isinstance(data, QuantizedParameter):
            quantizer = data.quantizer
        elif quantizer is None and isinstance(old := weight_being_replaced(), QuantizedParameter):
            quantizer = old.quantizer  # accelerate passes only the data
        if requires_grad:
            raise ValueError("QuantizedParameter is frozen: requires_grad=True is not supported.")
        if not isinstance(quantizer, FP_Quantize | None):
            raise TypeError(
                f"QuantizedParameter: quantizer must be an FP_Quantize, "
                f"not {type(quantizer).__name__}."
            )
        # A quantizer remembers one tensor's shape, so each parameter has its own.
        own = copy.copy(quantizer) if quantizer else FP_Quantize(quantization_config)
        own.q_config = quantization_config or own.q_config
        data = torch.empty(0) if data is None else data.detach()
        if data.dtype == torch.uint8 and own._layout is not None:
            data = own._layout.as_groups(data).view(-1)
        else:
            own._plan(data)
            own._layout = own._scales = None
        self = cls._wrap(data, own)
        vars(self).update(marks)
        if data.dtype == own.q_config.source_dtype:
            self._pack_if_on_compute_device()
        return self

    @classmethod
    def _wrap(cls, data: Tensor, quantizer: FP_Quantize) -> QuantizedParameter:
        self: QuantizedParameter = Tensor._make_subclass(cls, data.detach(), False)
        self.quantization_config, self.quantizer = quantizer.q_config, quantizer
        return self

    @property
    def _layout(self) -> Layout | None:
        """None until the data is packed."""
        return self.quantizer._layout if self.dtype == torch.uint8 else None

    def _pack(self) -> None:
        self.quantizer.q_config = self.quantization_config
        groups = self.quantizer.quantize(self.data)
        assert isinstance(groups, Tensor)
        self.data = groups.view(-1)

    def _pack_if_on_compute_device(self) -> None:
        if self._layout is None and self.device.type == compute_device().type:
            self._pack()

    def dequantized(self) -> Tensor:
        """The values in their original shape and dtype; the data itself until it is packed."""
        return self.data if self._layout is None else self._layout.unpack(self.data)

    def to(self, *args: Any, **kwargs: Any) -> QuantizedParameter:
        data = self.data.to(*args, **kwargs)
        if self._layout is not None and data.dtype != torch.uint8:
            raise TypeError(
                f"Packed bytes cannot be cast to {data.dtype}. Cast the result of dequantized()."
            )
        # Module.to keeps this object and takes only the result's data, so they share the quantizer.
        moved = self._wrap(data, self.quantizer)
        moved.quantization_config = self.quantization_config
        moved._pack_if_on_compute_device()
        return moved

    def cuda(self, device: Any = None, *args: Any, **kwargs: Any) -> QuantizedParameter:
        return self.to("cuda" if device is None else device, None, *args, **kwargs)

    def cpu(self, *args: Any, **kwargs: Any) -> QuantizedParameter:
        return self.to("cpu", *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedParameter:
        clone = memo[id(self)] = self._wrap(self.data.clone(), self.quantizer)
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def __reduce_ex__(self, protocol: Any) -> Any:
        layout = self._layout
        stored = layout and (layout.scheme._spec, layout.shape, layout.dtype)
        return _unpickle, (FORMAT_VERSION, self.data, vars(self.quantization_config), stored)


def _stored_layout(fields: object) -> Layout:
    match fields:
        case str(spec), shape, torch.dtype() as dtype if is_shape(shape) and dtype in KERNEL_DTYPES:
            scheme = Scheme.parse(spec)
            element, width = scheme.element, scheme.block[1] or 0
            if scheme == group_scheme(element.bits, element.mantissa_bits, width):
                return Layout(scheme, tuple(shape), dtype)
    raise ValueError("its layout is damaged")


def _unpickle(version: int, *fields: Any) -> QuantizedParameter:
    """Users' pickles name this function and its module, so neither may move."""
    with prefix_errors("Cannot use this pickled QuantizedParameter"):
        check_version(version, FORMAT_VERSION)
        match fields:
            case data, dict(config), layout if is_dense(data) and config.keys() <= _SETTINGS:
                quantizer = FP_Quantize(QuantizationConfig(**config))
            case _:
                raise ValueError("it is damaged")
        if layout is not None:
            stored = _stored_layout(layout)
            quantizer._remember(stored, stored.as_groups(data))
    return QuantizedParameter._wrap(data, quantizer)


torch.serialization.add_safe_globals([_unpickle])
