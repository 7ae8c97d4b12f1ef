"""The FP8 layer, and the classes that converted layers take."""

from __future__ import annotations

import abc
import functools
import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fewbits.kernels._shared.hooked_forward import change_class
from fewbits.kernels._shared.protocol import declared, is_dtensor

from .. import _internals
from .._distributed.dtensor import sharded_linear
from .._scales.dtypes import QTYPES
from .._scales.meta import ScalingMeta
from .._scales.model_state import flatten_metas
from . import ops
from .recipes import RECIPES
from .state import LayerState, Sharding

DTYPES = torch.float32, torch.bfloat16, torch.float16
_ATTRIBUTES = "recipe", "_scaling_metas", "_handle", "_sharding", "_monitor", "_last_dtype"


def new_metas(operation: str, recipe: str, window_size: int, margin: int) -> dict[str, ScalingMeta]:
    """Only delayed scaling has metas, but the arguments are checked for every recipe."""
    if not isinstance(recipe, str) or recipe not in RECIPES:
        known = ", ".join(RECIPES)
        raise ValueError(f"{operation}: recipe must be one of {known}, not {recipe!r}.")
    schemes = RECIPES[recipe]
    roles = {"input": schemes.input, "weight": schemes.weight, "wgrad": schemes.weight}
    metas = {
        role: ScalingMeta(QTYPES[scheme.element], window_size=window_size, margin=margin)
        for role, scheme in (roles | {"ograd": schemes.ograd}).items()
    }
    if margin and not schemes.delayed:
        raise ValueError(f"{operation}: margin= is for the delayed recipe, not for {recipe!r}.")
    return metas if schemes.delayed else {}


class Float8Layer(LayerState):
    """A mixin that precedes a linear layer's own class in the MRO, and replaces ``forward``."""

    __fewbits__: ClassVar[dict[str, Any]] = {**LayerState.__fewbits__, "fp8": True}

    weight: Any
    bias: Any
    _inputs_first = False
    _original_class: type = nn.Linear

    def _set_up(self, recipe: str, metas: dict[str, ScalingMeta]) -> None:
        self.recipe, self.scaling_metas = recipe, metas
        self._handle, self._sharding = ops.new_handle(self), Sharding()
        self._sharding.notice(self.weight)
        if metas and not self.weight.is_meta:
            self._move_scale_buffers(self.weight.device)

    def _revert(self) -> None:
        kind: type = type(self)
        self.scaling_metas = {}
        for name in _ATTRIBUTES:
            vars(self).pop(name, None)
        change_class(self, unconverted_class(kind))

    def forward(self, input: Tensor) -> Tensor:
        if is_dtensor(self.weight) or is_dtensor(input):
            return sharded_linear(self._run, input, self.weight, self.bias, self._inputs_first)
        if input.is_nested:
            if input.layout != torch.jagged or not input.is_contiguous():
                raise RuntimeError("Float8Linear: a nested input must be jagged and contiguous.")
            rows = self._run(input.values(), self.weight, self.bias, "")
            return torch.nested.nested_tensor_from_jagged(rows, input.offsets())  # type: ignore[attr-defined]
        return self._run(input, self.weight, self.bias, "")

    def _run(self, x: Tensor, weight: Tensor, bias: Tensor | None, splits: str) -> Tensor:
        features, kind = weight.shape[0 if self._inputs_first else 1], x.device.type
        autocast = kind != "meta" and torch.is_autocast_enabled(kind)
        if x.ndim == 0 or x.shape[-1] != features or x.device != weight.device:
            raise RuntimeError(
                f"Float8Linear: the weight takes {features} features on {weight.device}, but the "
                f"input has shape {tuple(x.shape)} on {x.device}."
            )
        if x.dtype not in DTYPES or weight.dtype not in (DTYPES if autocast else (x.dtype,)):
            raise RuntimeError(
                "Float8Linear: the input and the weight must be float32, bfloat16 or float16, and "
                f"the same outside autocast, not {x.dtype} and {weight.dtype}."
            )
        if declared(weight, "packed"):
            raise RuntimeError(
                "Float8Linear: the weight is quantized already, and would be rounded twice. Call "
                "revert(model) before loading quantized weights."
            )
        dtype = torch.get_autocast_dtype(kind) if autocast else x.dtype
        keep = weight.requires_grad and torch.is_grad_enabled()
        # Only backward passes update the history, so without them it would go stale and saturate.
        delayed = self.recipe == "delayed" and self.training and self.weight.requires_grad
        call = self.recipe, dtype, self._inputs_first, self.training, delayed, splits
        rows = x.reshape(math.prod(x.shape[:-1]), features)
        out: Tensor = ops.linear(self._handle, rows, weight, bias, keep, *call)[0]
        # Not a view, so that hooks on it survive an in-place operation.
        return _internals.unsafe_view(out, (*x.shape[:-1], out.shape[1]))

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == "weight" and "_sharding" in vars(self):
            self._sharding.notice(param)

    def __setattr__(self, name: str, value: Any) -> None:
        # Unless this is overridden, FSDP2 swaps parameters without register_parameter.
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        vars(self).pop("_monitor", None)
        self._handle = ops.new_handle(self)
        self._sharding.notice(self.weight)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"recipe={self.recipe!r}"]))


class Float8Linear(Float8Layer, nn.Linear, metaclass=abc.ABCMeta):
    """``nn.Linear`` with all three matmuls in FP8. Every converted layer is an instance of it."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "current",
        window_size: int = 16,
        margin: int = 0,
    ) -> None:
        metas = new_metas("Float8Linear", recipe, window_size, margin)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._set_up(recipe, metas)
        flatten_metas([("", self)], None)


def is_conv1d(kind: type) -> bool:
    """transformers' Conv1D is a linear layer whose weight is [in, out]."""
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


@functools.cache
def converted_class(plain: type) -> type[Float8Layer]:
    if plain is nn.Linear:
        return Float8Linear
    namespace = {
        "__module__": __name__,
        "__reduce_ex__": lambda self, _: (_blank, (plain,), self.__getstate__()),
        "__repr__": nn.Module.__repr__,
        "_inputs_first": any(map(is_conv1d, plain.__mro__)),
        "_original_class": plain,
    }
    kind = type(f"Float8{plain.__name__}", (Float8Layer, plain), namespace)
    return Float8Linear.register(kind)


def _blank(plain: type) -> Float8Layer:
    return object.__new__(converted_class(plain))


@functools.cache
def unconverted_class(kind: type) -> type:
    """The class without the mixin, even if FSDP2 or a parametrization has since subclassed it."""
    if not issubclass(kind, Float8Layer):
        return kind
    if kind is converted_class(kind._original_class):
        return kind._original_class
    namespace = {k: v for k, v in vars(kind).items() if not k.startswith(("_abc", "__abstract"))}
    name = kind.__name__.replace("Float8", "")
    return type(name, tuple(map(unconverted_class, kind.__bases__)), namespace)
