"""QuantizedTensor: packed values that stand in for an ordinary tensor."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, TypeGuard, cast

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from fewbits.kernels import BoundLinear, PackedMatrix, Scheme, dequantize_blocks, packed_linear

from .._internals import (
    is_any_autocast_enabled,
    is_jit_tracing,
    no_subclass_torch_function,
    without_spare_key,
)
from .._validation import check_version, is_dense, is_shape, prefix_errors
from .memory import make_wrapper
from .read_only import Kwargs, ReadOnlyTensor, workaround

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LOGICAL_DTYPES = (*KERNEL_DTYPES, torch.float64)
PICKLE_VERSION = 1
_PARTS = "_codes", "_scales", "_global_scale"

# Ops that work on the packed form; ops.py fills this. NotImplemented means "dequantize".
PACKED_OPS: dict[Any, Callable[..., Any]] = {}


def swap_last(sizes: Sequence[int], swap: bool = True) -> tuple[int, ...]:
    return (*sizes[:-2], sizes[-1], sizes[-2]) if swap else tuple(sizes)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """All dimensions but the last count as rows."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def _contiguous_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * torch.sym_max(shape[dim], 1)
    return strides


class QuantizedTensor(ReadOnlyTensor):
    """A quantized tensor with the shape and dtype of the original. Made by ``quantize``.

    ``F.linear`` and matmuls with it on the right are fused, and ``F.embedding`` decodes
    only the rows asked for. Any other read dequantizes, or raises if it needs an address. A write
    raises, except ``copy_`` from a tensor of the same scheme and shape, and assigning its own cast
    or moved copy to ``.data``. A cast between floating dtypes changes only the dtype that it
    dequantizes to.
    """

    __fewbits__: ClassVar[dict[str, Any]] = {"packed": True}

    _scheme: Scheme
    _cols: int
    _codes: Tensor
    _scales: Tensor
    _global_scale: Tensor | None
    # The packed rows run along the second-to-last dimension, as Conv1D's [in, out] weight needs.
    _transposed: bool
    _bound: BoundLinear | None = None

    # It takes only tensors and constants, so that torch.compile can put the call into a graph.
    def __new__(
        cls,
        scheme: str | Tensor,
        shape: Sequence[int] = (),
        dtype: torch.dtype = torch.float32,
        transposed: bool = False,
        *parts: Tensor,
        requires_grad: bool = False,
    ) -> QuantizedTensor:
        if isinstance(scheme, Tensor):  # called as if it were nn.Parameter
            return _as_parameter(scheme, requires_grad)
        stored = swap_last(shape, transposed)
        strides = swap_last(_contiguous_strides(stored), transposed)
        self = make_wrapper(cls, shape, strides, dtype=dtype, device=parts[0].device)
        packed = PackedMatrix(Scheme.parse(scheme), matrix_shape(stored)[1], *parts)
        self._scheme, self._cols, self._codes, self._scales, self._global_scale = packed
        self._transposed = transposed
        return self

    @property
    def scheme(self) -> Scheme:
        return self._scheme

    @property
    def packed(self) -> PackedMatrix:
        """The codes and scales themselves, not copies."""
        return PackedMatrix(self._scheme, self._cols, self._codes, self._scales, self._global_scale)

    @property
    def packed_nbytes(self) -> int:
        return self.nbytes

    def dequantize(self) -> Tensor:
        """A new plain tensor of this shape and dtype."""
        dtype = self.dtype
        rows = dequantize_blocks(
            self.packed, dtype=dtype if dtype in KERNEL_DTYPES else torch.float32
        )
        values = rows.to(dtype).view(swap_last(self.shape, self._transposed))
        return values.mT if self._transposed else values

    def storage(self) -> NoReturn:
        """safetensors, and so every ``save_pretrained``, ends up here."""
        raise RuntimeError(
            "A quantized tensor has no plain storage, so it cannot be saved like other tensors. "
            "Use fewbits.fp_quant.hf.save_pretrained(model, folder) for a transformers model, or "
            "fewbits.fp_quant.save(model, path). For PEFT, import fewbits.fp_quant.hf first."
        )

    def _bind(self) -> None:
        if not is_jit_tracing() and self.ndim == 2 and not self._transposed:
            self._bound = BoundLinear(self.packed)

    def _values_for_reading(self) -> Tensor:
        return self.dequantize()

    def _take_data(self, other: object) -> None:
        """PEFT casts, and diffusers offloads, with ``p.data = p.data.to(...)``."""
        if not self._is_packed_like(other):
            return super()._take_data(other)
        # Comparing across devices would make each move wait for a second one.
        if self.device == other.device and not self.is_meta:
            pairs = zip(self._parts(), other._parts(), strict=True)
            if not all(mine is theirs or torch.equal(mine, theirs) for mine, theirs in pairs):
                return super()._take_data(other)
        with no_subclass_torch_function(), without_spare_key():
            self.data = other
        self._codes, self._scales, self._global_scale = other.packed[2:]
        self._bound = None

    def _packing(self) -> tuple[str, tuple[int, ...], bool]:
        return str(self._scheme), tuple(self.shape), self._transposed

    def _is_packed_like(self, other: object) -> TypeGuard[QuantizedTensor]:
        return isinstance(other, QuantizedTensor) and self._packing() == other._packing()

    def _map(
        self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
    ) -> QuantizedTensor:
        layout = self._scheme._spec, self.shape, dtype or self.dtype, self._transposed
        return QuantizedTensor(*layout, *map(function, self._parts()))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func is F.linear:
            # Each token of a language model passes here for every layer, so it is kept short.
            if not (kwargs or is_compiling()) and type(weight := args[1]) is QuantizedTensor:
                if weight._bound is None:
                    weight._bind()
                elif not (is_grad_enabled() and weight.requires_grad):
                    out = weight._bound(args[0], *args[2:])
                    if out is not None:
                        return out
            with no_subclass_torch_function():
                return _linear(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def _run(cls, func: Any, args: Any, kwargs: Kwargs) -> Any:
        if func in PACKED_OPS:
            result = PACKED_OPS[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return super()._run(func, args, kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype, bool]]:
        names = [name for name in _PARTS if getattr(self, name) is not None]
        return names, (str(self._scheme), self.dtype, self._transposed)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[str, torch.dtype, bool], shape: Any, strides: Any
    ) -> QuantizedTensor:
        scheme, dtype, transposed = context
        parts = [inner[name] for name in _PARTS if name in inner]
        return QuantizedTensor(scheme, shape, dtype, transposed, *parts)

    def _stable_hash_for_caching(self) -> str:
        """What torch.compile's disk cache must tell apart; values are not part of it."""
        strides = [part.stride() for part in self._parts()]
        return repr(
            (self.__tensor_flatten__(), self.shape, strides, self.device, self.requires_grad)
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        layout = str(self._scheme), tuple(self.shape), self.dtype, self._transposed
        is_parameter = isinstance(self, torch.nn.Parameter)
        return _unpickle, (PICKLE_VERSION, *layout, self._parts(), is_parameter)

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedTensor:
        clone = memo[id(self)] = self._map(Tensor.clone)
        extras = {name: value for name, value in vars(self).items() if name not in vars(clone)}
        extras.pop("_bound", None)
        vars(clone).update(copy.deepcopy(extras, memo))
        return clone

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedTensor({self._scheme}, shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device='{self.device}')"
        )


def _as_parameter(value: Tensor, requires_grad: bool) -> QuantizedTensor:
    """What ``type(weight)(value, requires_grad=...)`` gives, which is how frameworks copy one."""
    if (restored := workaround(QuantizedTensor, value)) is not NotImplemented:
        value = restored
    if not isinstance(value, QuantizedTensor):
        raise RuntimeError(
            "A quantized weight cannot be replaced by plain values. Load plain weights before "
            "quantize_model, or a quantized file with fewbits.fp_quant.load, and dispatch the "
            "model afterwards. To change the weight, call dequantize_model() first."
        )
    return cast(QuantizedTensor, torch.nn.Parameter(value, requires_grad=requires_grad))


def wrap(
    packed: PackedMatrix, shape: Sequence[int], dtype: torch.dtype, transposed: bool = False
) -> QuantizedTensor:
    parts = [packed.codes, packed.scales]
    if packed.global_scale is not None:
        parts.append(packed.global_scale)
    return QuantizedTensor(packed.scheme._spec, tuple(shape), dtype, transposed, *parts)


def fused_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, inner_is_last: bool
) -> Tensor | None:
    """``x @ weight.T + bias`` if ``inner_is_last``, else ``x @ weight + bias``; None if unfused."""
    if type(weight) is not QuantizedTensor or weight.ndim != 2 or x.dtype not in KERNEL_DTYPES:
        return None
    if isinstance(x, ReadOnlyTensor) or (bias is not None and isinstance(bias, ReadOnlyTensor)):
        return None
    if bias is not None and bias.shape != (weight.shape[0 if inner_is_last else 1],):
        return None
    return packed_linear(x, weight.packed, bias, transposed=weight._transposed == inner_is_last)


def autocast_input(x: Tensor) -> Tensor:
    """The input as autocast would hand it to a linear layer."""
    if not is_any_autocast_enabled() or x.dtype not in KERNEL_DTYPES or x.is_meta:
        return x
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out = None
    if not (weight.requires_grad and torch.is_grad_enabled()):
        out = fused_matmul(autocast_input(input), weight, bias, inner_is_last=True)
    return F.linear(input, weight, bias) if out is None else out


def assemble(
    scheme: str, shape: Sequence[int], dtype: torch.dtype, transposed: bool, parts: Sequence[Tensor]
) -> QuantizedTensor:
    """Builds a tensor from stored parts, and raises ValueError if they do not agree."""
    if dtype not in LOGICAL_DTYPES or (transposed and len(shape) < 2):
        raise ValueError(f"A quantized tensor cannot be {dtype} of shape {shape}, {transposed=}.")
    rows, cols = matrix_shape(swap_last(shape, transposed))
    packed = PackedMatrix(Scheme.parse(scheme), cols, *parts)
    packed.validate()
    if packed.rows != rows:
        raise ValueError(f"Shape {tuple(shape)} needs {rows} packed rows, not {packed.rows}.")
    return wrap(packed, shape, dtype, transposed)


def _unpickle(version: int, *fields: Any) -> Tensor:
    with prefix_errors("Cannot use this pickled QuantizedTensor"):
        check_version(version, PICKLE_VERSION)
        match fields:
            case (
                str(scheme),
                shape,
                torch.dtype() as dtype,
                bool(swap),
                [*parts],
                bool(is_parameter),
            ) if is_shape(shape) and len(parts) in (2, 3) and all(map(is_dense, parts)):
                tensor = assemble(scheme, shape, dtype, swap, parts)
            case _:
                raise ValueError("it is damaged")
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


# Pickles name it so, as they always have; _old_names.py leads from there to here.
_unpickle.__module__ = __package__
torch.serialization.add_safe_globals([_unpickle])
