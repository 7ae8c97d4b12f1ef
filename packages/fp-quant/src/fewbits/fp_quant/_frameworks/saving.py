"""Teaches the frameworks that are imported already to save a model with quantized weights.

They ask a weight nothing until they have written half a folder, and a quantized submodule cannot
reach the model that holds it. So their save methods are wrapped on the class, once a weight is
quantized. A model without quantized weights passes through unchanged.
"""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, TypeVar

from torch import nn

from .._slots import refuse_shards, slots_of
from .._tensor.quantized import QuantizedTensor
from .._tensor.read_only import ReadOnlyTensor

_Model = TypeVar("_Model", bound=nn.Module)
_TRANSFORMERS = "transformers.modeling_utils"
_lock = threading.Lock()
_wrapped: set[type] = set()


def any_quantized(tensors: Iterable[object]) -> bool:
    """FSDP2's packed shards count too."""
    return any(isinstance(getattr(t, "_local_tensor", t), ReadOnlyTensor) for t in tensors)


def shallow_copy(model: _Model) -> _Model:
    """Shares the submodules and tensors. Attributes set on it do not reach the model."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model))
    return twin


def _save_dequantized(save: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """For frameworks whose loaders take only unquantized weights."""
    if not any_quantized(model.parameters()):
        return save(model, *args, **kwargs)
    refuse_shards(slots_of(model, save.__name__), save.__name__)
    state = model.state_dict()
    for name, tensor in state.items():
        if tensor.is_meta:
            raise ValueError(f"{save.__name__}: {name!r} is offloaded or has no values.")
        if isinstance(tensor, QuantizedTensor):
            state[name] = tensor.cpu().dequantize().contiguous()
    twin = shallow_copy(model)
    vars(twin)["state_dict"] = lambda: dict(state)
    return save(twin, *args, **kwargs)


def _save_diffusers(save: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if any_quantized(model.parameters()):
        warnings.warn(
            "save_pretrained: diffusers cannot load packed weights, so their values are saved at "
            "full size. To keep them packed, use fewbits.fp_quant.save(model, path).",
            stacklevel=3,
        )
    return _save_dequantized(save, model, *args, **kwargs)


def _wrap(module: str, class_name: str, method: str, around: Callable[..., Any]) -> None:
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


def _transformers_support() -> ModuleType | None:
    if _TRANSFORMERS not in sys.modules:
        return None
    try:
        from ..hf import _own_methods
    except ImportError:  # quantizing works with any release; only the plug-in needs a recent one
        return None
    return _own_methods


def support_frameworks(model: nn.Module | None = None) -> None:
    """Call it when a model has got quantized weights, or is about to."""
    _wrap("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained", _save_diffusers)
    layers = "sentence_transformers.base.modules.module"
    _wrap(layers, "Module", "save_torch_weights", _save_dequantized)
    if support := _transformers_support():
        _wrap(_TRANSFORMERS, "PreTrainedModel", "save_pretrained", support.save)
        if model is not None:
            support.equip(model)


def forget_quantization(model: nn.Module) -> None:
    """Call it when a model has no quantized weight left."""
    if support := _transformers_support():
        support.unequip(model)
