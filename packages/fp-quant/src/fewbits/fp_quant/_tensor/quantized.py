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

from fewbits.kernels import Activations, BoundLinear, PackedMatrix, Scheme, dequantize_blocks
from fewbits.kernels._activations import input_rounding
from fewbits.kernels._bound_experts import BoundExperts

from .._internals import (
    is_jit_tracing,
    no_subclass_torch_function,
    without_spare_key,
)
from .._validation import check_version, is_dense, is_shape, prefix_errors
from .matmul import KERNEL_DTYPES, keeping_fused, linear
from .memory import make_wrapper
from .read_only import Kwargs, ReadOnlyTensor, workaround

LOGICAL_DTYPES = (*KERNEL_DTYPES, torch.float64)
PICKLE_VERSION = 2
PARTS = "_codes", "_scales", "_global_scale", "_input_scale"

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
    dequantizes to. With ``activations``, those matmuls round an input that meets its blocks.
    """

    __fewbits__: ClassVar[dict[str, Any]] = {"packed": True}

    _scheme: Scheme
    _cols: int
    _codes: Tensor
    _scales: Tensor
    _global_scale: Tensor | None
    _activations: Activations | None
    # A scalar, or one for each expert of a stack.
    _input_scale: Tensor | None
    # The packed rows run along the second-to-last dimension, as Conv1D's [in, out] weight needs.
    _transposed: bool
    _bound: BoundLinear | None = None
    _bound_experts: BoundExperts | None = None

    # It takes only tensors and constants, so that torch.compile can put the call into a graph.
    def __new__(
        cls,
        scheme: str | Tensor,
        shape: Sequence[int] = (),
        dtype: torch.dtype = torch.float32,
        transposed: bool = False,
        *parts: Tensor,
        activations: Activations | None = None,
        requires_grad: bool = False,
    ) -> QuantizedTensor:
        if isinstance(scheme, Tensor):  # called as if it were nn.Parameter
            return _as_parameter(scheme, requires_grad)
        stored = swap_last(shape, transposed)
        strides = swap_last(_contiguous_strides(stored), transposed)
        self = make_wrapper(cls, shape, strides, dtype=dtype, device=parts[0].device)
        self._scheme, self._cols = Scheme.parse(scheme), matrix_shape(stored)[1]
        self._codes, self._scales, *rest = parts
        self._global_scale = rest.pop(0) if self._scheme.has_global_scale else None
        self._input_scale = rest[0] if rest else None
        self._transposed, self._activations = transposed, activations
        return self

    @property
    def scheme(self) -> Scheme:
        return self._scheme

    @property
    def activations(self) -> Activations | None:
        """The format that its inputs are rounded to, or None if they are exact."""
        return self._activations

    @property
    def input_scale(self) -> Tensor | None:
        """The calibrated scale of its inputs, as for ``round_activations``, if it has one."""
        return self._input_scale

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
            self._bound = BoundLinear(self.packed, **self._rounding)

    @property
    def _rounding(self) -> dict[str, Any]:
        return {"activations": self._activations, "input_scale": self._input_scale}

    def _bind_experts(self) -> BoundExperts:
        self._bound_experts = BoundExperts(self.packed, len(self), **self._rounding)
        return self._bound_experts

    def _set_activations(self, activations: Activations | None) -> None:
        if activations != self._activations:
            self._activations, self._input_scale = activations, None
            self._bound = self._bound_experts = None

    def _set_input_scale(self, scale: Tensor) -> None:
        self._input_scale, self._bound = scale, None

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
        self._input_scale = other._input_scale
        self._bound = self._bound_experts = None

    def _packing(self) -> tuple[Any, ...]:
        """The scheme, shape and orientation, and then what only format version 2 can store."""
        return str(self._scheme), tuple(self.shape), self._transposed, *self._extras().items()

    def _extras(self) -> dict[str, Any]:
        extras: dict[str, Any] = {"activations": self._activations} if self._activations else {}
        if self._global_scale is not None and self._global_scale.ndim:
            extras["global_scale_shape"] = list(self._global_scale.shape)
        if self._input_scale is not None:
            extras["input_scale_shape"] = list(self._input_scale.shape)
        return extras

    def _can_hold(self, other: object) -> TypeGuard[QuantizedTensor]:
        """Whether the other's parts can be copied in. One scale may stand for each expert's."""
        if not isinstance(other, QuantizedTensor) or self._packing()[:3] != other._packing()[:3]:
            return False
        mine, theirs = self._parts()[2:], other._parts()[2:]
        return (self._activations, len(mine)) == (other._activations, len(theirs)) and all(
            part.shape == to.shape or part.numel() == 1
            for to, part in zip(mine, theirs, strict=True)
        )

    def _is_packed_like(self, other: object) -> TypeGuard[QuantizedTensor]:
        return isinstance(other, QuantizedTensor) and self._packing() == other._packing()

    def _map(
        self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
    ) -> QuantizedTensor:
        layout = self._scheme._spec, self.shape, dtype or self.dtype, self._transposed
        return QuantizedTensor(
            *layout, *map(function, self._parts()), activations=self._activations
        )

    def _with(self, packed: PackedMatrix) -> QuantizedTensor:
        """The same weight in another packing."""
        return wrap(packed, self.shape, self.dtype, self._transposed, **self._rounding)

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
                return linear(*args, **kwargs or {})
        func, args = keeping_fused(func, args)
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def _run(cls, func: Any, args: Any, kwargs: Kwargs) -> Any:
        if func in PACKED_OPS:
            result = PACKED_OPS[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return super()._run(func, args, kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = [name for name in PARTS if getattr(self, name) is not None]
        return names, (str(self._scheme), self.dtype, self._transposed, self._activations)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], shape: Any, strides: Any
    ) -> QuantizedTensor:
        scheme, dtype, transposed, activations = context
        parts = [inner[name] for name in PARTS if name in inner]
        return QuantizedTensor(scheme, shape, dtype, transposed, *parts, activations=activations)

    def _stable_hash_for_caching(self) -> str:
        """What torch.compile's disk cache must tell apart; values are not part of it."""
        strides = [(part.shape, part.stride()) for part in self._parts()]
        return repr(
            (self.__tensor_flatten__(), self.shape, strides, self.device, self.requires_grad)
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        layout = str(self._scheme), tuple(self.shape), self.dtype, self._transposed
        is_parameter = isinstance(self, torch.nn.Parameter)
        fields = *layout, self._parts(), is_parameter
        # The oldest version that can hold it, so that older releases read what they can.
        return _unpickle, (2, *fields, self._activations) if self._extras() else (1, *fields)

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedTensor:
        clone = memo[id(self)] = self._map(Tensor.clone)
        extras = {name: value for name, value in vars(self).items() if name not in vars(clone)}
        for name in "_bound", "_bound_experts":
            extras.pop(name, None)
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
    packed: PackedMatrix,
    shape: Sequence[int],
    dtype: torch.dtype,
    transposed: bool = False,
    *,
    activations: Activations | None = None,
    input_scale: Tensor | None = None,
) -> QuantizedTensor:
    """Checks nothing. For parts that come from a file, use ``assemble``."""
    optional = packed.global_scale, input_scale
    parts = packed.codes, packed.scales, *(part for part in optional if part is not None)
    layout = packed.scheme._spec, tuple(shape), dtype, transposed
    return QuantizedTensor(*layout, *parts, activations=activations)


def assemble(
    scheme: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    transposed: bool,
    parts: Sequence[Tensor],
    activations: Activations | None = None,
) -> QuantizedTensor:
    """Builds a tensor from stored parts, and raises ValueError if they do not agree.

    They are the codes, the scales, the global scale if the scheme has one, and any input scale.
    """
    if dtype not in LOGICAL_DTYPES or (transposed and len(shape) < 2):
        raise ValueError(f"A quantized tensor cannot be {dtype} of shape {shape}, {transposed=}.")
    (rows, cols), parsed = matrix_shape(swap_last(shape, transposed)), Scheme.parse(scheme)
    count = 2 + parsed.has_global_scale
    if len(parts) > count + 1:
        raise ValueError(f"A {parsed} tensor cannot have {len(parts)} parts.")
    packed = PackedMatrix(parsed, cols, *parts[:count])
    packed.validate()
    if packed.rows != rows:
        raise ValueError(f"Shape {tuple(shape)} needs {rows} packed rows, not {packed.rows}.")
    scale = parts[count] if len(parts) > count else None
    experts = shape[0] if len(shape) == 3 else None
    input_rounding("A quantized tensor", activations, scale, packed.codes.device, experts)
    if not (scale is None or scale.is_meta or ((scale > 0) & scale.isfinite()).all()):
        raise ValueError(f"An input scale must be positive and finite, not {scale.tolist()!r:.80}.")
    return wrap(packed, shape, dtype, transposed, activations=activations, input_scale=scale)


def _unpickle(version: int, *fields: Any) -> Tensor:
    with prefix_errors("Cannot use this pickled QuantizedTensor"):
        check_version(version, PICKLE_VERSION)
        match (*fields, None) if version == 1 else fields:
            case (
                str(scheme),
                shape,
                torch.dtype() as dtype,
                bool(swap),
                [*parts],
                bool(is_parameter),
                str() | None as activations,
            ) if is_shape(shape) and len(parts) >= 2 and all(map(is_dense, parts)):
                tensor = assemble(scheme, shape, dtype, swap, parts, cast(Activations, activations))
            case _:
                raise ValueError("it is damaged")
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


# Pickles name it so, as they always have; _old_names.py leads from there to here.
_unpickle.__module__ = __package__
torch.serialization.add_safe_globals([_unpickle])
