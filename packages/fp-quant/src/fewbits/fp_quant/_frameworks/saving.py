"""Wraps the save methods of frameworks, so that they can save a model with quantized weights.

These methods have no hook, and they write part of a folder before they first touch a weight. A
quantized submodule has no reference to the model that holds it, so the method is wrapped on the
class, when the first weight is quantized. Unquantized models pass through unchanged.
"""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import nn

from .._internals import shard_or_self
from .._slots import refuse_shards, slots_of
from .._tensor.quantized import QuantizedTensor
from .._tensor.read_only import ReadOnlyTensor

_Model = TypeVar("_Model", bound=nn.Module)
_lock = threading.Lock()
_wrapped: set[type] = set()


def any_quantized(tensors: Iterable[object]) -> bool:
    """FSDP2's packed shards count too."""
    return any(isinstance(shard_or_self(t), ReadOnlyTensor) for t in tensors)


def shallow_copy(model: _Model) -> _Model:
    """Shares the submodules and tensors. Attributes set on it do not reach the model."""
    stand_in = object.__new__(type(model))
    vars(stand_in).update(vars(model))
    return stand_in


def _save_dequantized(save: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not any_quantized(model.parameters()):
        return save(model, *args, **kwargs)
    refuse_shards(slots_of(model, save.__name__), save.__name__)
    state = model.state_dict()
    for name, tensor in state.items():
        if tensor.is_meta:
            raise ValueError(f"{save.__name__}: {name!r} is offloaded or has no values.")
        if isinstance(tensor, QuantizedTensor):
            state[name] = tensor.cpu().dequantize().contiguous()
    stand_in = shallow_copy(model)
    vars(stand_in)["state_dict"] = lambda: dict(state)
    return save(stand_in, *args, **kwargs)


def _save_diffusers(save: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if save_packed := getattr(getattr(model, "hf_quantizer", None), "save_packed", None):
        return save_packed(save, model, *args, **kwargs)
    if any_quantized(model.parameters()):
        warnings.warn(
            "save_pretrained: the weights' values are saved at full size. To keep them packed, "
            "load the model with fewbits.fp_quant.diffusers.FewbitsConfig, or use "
            "fewbits.fp_quant.save(model, path).",
            stacklevel=3,
        )
    return _save_dequantized(save, model, *args, **kwargs)


def wrap_method(module: str, class_name: str, method: str, around: Callable[..., Any]) -> None:
    """Makes the method call ``around(original, self, ...)``, if its module is imported."""
    kind = getattr(sys.modules.get(module), class_name, None)
    with _lock:
        if kind is None or kind in _wrapped:
            return
        original = getattr(kind, method)

        @functools.wraps(original)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            return around(original, self, *args, **kwargs)

        setattr(kind, method, wrapper)
        _wrapped.add(kind)


def wrap_dequantizing_saves() -> None:
    """For diffusers and sentence-transformers, whose loaders cannot read packed weights."""
    wrap_method("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained", _save_diffusers)
    layers = "sentence_transformers.base.modules.module"
    wrap_method(layers, "Module", "save_torch_weights", _save_dequantized)
