"""The linear layer whose matmuls run in FP8 or FP4."""

from __future__ import annotations

import abc
import math
from typing import Any

import torch
from torch import Tensor, nn

from fewbits.kernels._shared.protocol import declared, is_dtensor

from .. import _internals
from .._distributed.dtensor import sharded_linear
from .._scales.model_state import flatten_metas
from .._scales.noise import NoiseClock, require_seed
from . import ops
from .converted import ConvertedLayer, blank, new_metas
from .recipes import FP4Recipe, recipe_name

DTYPES = torch.float32, torch.bfloat16, torch.float16


def compute_dtype(layer: str, x: Tensor, weight: Tensor, features: int) -> torch.dtype:
    """The dtype of the output. Raises unless the two can be multiplied."""
    kind = x.device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    if x.ndim == 0 or x.shape[-1] != features or x.device != weight.device:
        raise RuntimeError(
            f"{layer}: the weight takes {features} features on {weight.device}, but the "
            f"input has shape {tuple(x.shape)} on {x.device}."
        )
    if x.dtype not in DTYPES or weight.dtype not in (DTYPES if autocast else (x.dtype,)):
        raise RuntimeError(
            f"{layer}: the input and the weight must be float32, bfloat16 or float16, and "
            f"the same outside autocast, not {x.dtype} and {weight.dtype}."
        )
    if declared(weight, "packed"):
        raise RuntimeError(
            f"{layer}: the weight is quantized already, and would be rounded twice. Call "
            "revert(model) before loading quantized weights."
        )
    return torch.get_autocast_dtype(kind) if autocast else x.dtype


class Float8Layer(ConvertedLayer):
    """The mixin for ``nn.Linear``, its subclasses and transformers' ``Conv1D``."""

    weight: Any
    bias: Any
    _inputs_first = False

    @classmethod
    def _mixed_into(cls, plain: type) -> type[ConvertedLayer]:
        if plain is nn.Linear:
            return Float8Linear
        kind: Any = super()._mixed_into(plain)
        kind._inputs_first = any(map(is_conv1d, plain.__mro__))
        return Float8Linear.register(kind)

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
        features = weight.shape[0 if self._inputs_first else 1]
        dtype = compute_dtype("Float8Linear", x, weight, features)
        keep = weight.requires_grad and torch.is_grad_enabled()
        # Only backward passes update the history, so without them it would go stale and saturate.
        delayed = self.recipe == "delayed" and self.training and self.weight.requires_grad
        call = self.recipe, dtype, self._inputs_first, self.training, delayed, splits
        rows = x.reshape(math.prod(x.shape[:-1]), features)
        out: Tensor = ops.linear(self._handle, rows, weight, bias, keep, *call)[0]
        # Not a view, so that hooks on it survive an in-place operation.
        return _internals.unsafe_view(out, (*x.shape[:-1], out.shape[1]))


class Float8Linear(Float8Layer, nn.Linear, metaclass=abc.ABCMeta):
    """``nn.Linear`` with all three matmuls in FP8 or FP4. Converted linear layers are instances.

    In FP4, give each layer of a model a ``seed`` of its own, as ``convert`` does.
    """

    _original_class = nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | FP4Recipe = "current",
        window_size: int = 16,
        margin: int = 0,
        seed: int = 0,
    ) -> None:
        name = recipe_name("Float8Linear", recipe)
        metas = new_metas("Float8Linear", {name}, window_size, margin)
        require_seed("Float8Linear", seed)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._set_up(name, metas)
        self._follow_clock(NoiseClock(seed), 0)
        flatten_metas([("", self)], None)


def is_conv1d(kind: type) -> bool:
    """transformers' Conv1D is a linear layer whose weight is [in, out]."""
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def _blank(plain: type) -> ConvertedLayer:
    """What the pickles of earlier releases call."""
    return blank(plain, Float8Layer)
