"""The plug-in that from_pretrained and save_pretrained call."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer

from .. import _file
from .._folder.manifest import METHOD, Manifest
from .._folder.reader import Checkpoint
from .._model import dequantize_model
from .._tensor import QuantizedTensor
from ._adapters import register_with_peft, without_packed
from ._config import FewbitsConfig
from ._names import places_of
from ._plan import Choice, plan
from ._source import loaded_dtype


def stored_state(model: Any) -> dict[str, Tensor]:
    """The state dict with one name for each tied tensor, chosen as transformers does."""
    state = model.state_dict()
    ignored = set(model._keys_to_ignore_on_save or ())
    stand_ins = {
        name: tensor.packed.codes if isinstance(tensor, QuantizedTensor) else tensor
        for name, tensor in state.items()
        if name not in ignored
    }
    for name, tensor in stand_ins.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise ValueError(f"save_pretrained: {name!r} is not a tensor with values.")
        if ".base_layer." in name:
            raise ValueError("save_pretrained: the model has adapters. Merge or unload them first.")
    return {name: state[name] for name in remove_tied_weights_from_state_dict(stand_ins, model)}


def _frozen(weight: Tensor) -> Tensor:
    return nn.Parameter(weight, requires_grad=False)


def _check_shapes(model: Any, expected: dict[str, torch.Size]) -> None:
    """transformers 5.17 takes a tensor of any shape once a quantizer is in use."""
    for name, tensor in model.state_dict().items():
        if tensor.shape != expected.get(name, tensor.shape):
            raise RuntimeError(
                f"from_pretrained: {name!r} has shape {tuple(tensor.shape)} in the checkpoint, but "
                f"the config implies {tuple(expected[name])}. Correct the config, or upgrade "
                "transformers to use ignore_mismatched_sizes with quantized weights."
            )


class _Operation(ConversionOps):
    # Kept for later, as transformers would replace it by one that does not name the cause.
    error: Exception | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> _Operation:
        return self  # transformers copies a converter for each entry that it matches


class _Quantize(_Operation):
    def __init__(self, choices: dict[str, Choice]) -> None:
        self.choices = choices

    def convert(self, input_dict: dict[str, Any], model: Any, **_: Any) -> dict[str, Tensor]:
        results = {n: t[0] if isinstance(t, list) else t for n, t in input_dict.items()}
        for name in results.keys() & self.choices.keys():
            if results[name].shape != model.get_parameter(name).shape:
                del self.choices[name]  # transformers checks the shapes of plain weights only
            elif self.error is None:
                try:
                    results[name] = _frozen(self.choices[name].quantize(name, results[name]))
                except (TypeError, ValueError) as error:
                    self.error = error
        return results


class _Read(_Operation):
    """Takes each tensor from our reader, which verifies it.

    What transformers passes in are views of the mapped file, which it may have cast. Only their
    device is used.
    """

    def __init__(self, checkpoint: Checkpoint, places: dict[str, str]) -> None:
        self._checkpoint, self._unread = checkpoint, dict.fromkeys(checkpoint.parts)
        self._names = {place: name for name, place in places.items()}
        self.routes = {
            entry: (places[name], "weight" + entry.removeprefix(name))
            for name, entries in checkpoint.parts.items()
            for entry in entries
        }

    def convert(
        self, input_dict: dict[str, Any], full_layer_name: str, model: Any, **_: Any
    ) -> dict[str, Tensor]:
        place, mapped = full_layer_name, input_dict["weight"][0]
        try:
            self._unread.pop(self._names[place], None)
            tensor = self._checkpoint.read(self._names[place])
        except ValueError as error:
            self.error = self.error or error
            like = model.get_parameter_or_buffer(place)  # a missing weight would be initialized
            return {place: mapped.new_zeros((), dtype=like.dtype).expand(like.shape)}
        dtype = loaded_dtype(model, place) if tensor.is_floating_point() else tensor.dtype
        tensor = tensor.to(mapped.device, dtype)
        return {place: _frozen(tensor) if isinstance(tensor, QuantizedTensor) else tensor}

    def verify_the_rest(self) -> None:
        """The tensors that this model has no place for."""
        for name in self._unread:
            self._checkpoint.read(name)


class _Router(WeightConverter):
    """Matches a folder's entries by look-up; a pattern for each would take quadratic time."""

    __slots__ = ()

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        route: tuple[str, str | None] = self.operations[0].routes.get(
            source_key, (source_key, None)
        )
        return route


class FewbitsQuantizer(HfQuantizer):
    is_trainable = True
    _checkpoint: Checkpoint | None = None
    _model: Any = None
    _read: _Read | None = None

    def __init__(self, quantization_config: FewbitsConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._quantize = _Quantize({})
        self._shapes: dict[str, torch.Size] = {}

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> Any:
        places = (
            {str(place) for place in device_map.values()} if type(device_map) is dict else set()
        )
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "from_pretrained: quantized weights cannot be offloaded. Change the device_map."
            )
        return device_map

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._quantize.choices

    def get_quantize_ops(self) -> _Quantize:
        return self._quantize

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(
                "from_pretrained: quantized weights cannot be sharded. Drop the distributed_config."
            )
        self._model = model
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        if not self.pre_quantized:
            self._quantize.choices = plan(model, self.quantization_config)
        elif checkpoint_files:
            config = {"quantization_config": self.quantization_config.to_dict()}
            self._checkpoint = Checkpoint([Path(file) for file in checkpoint_files], config)

    def update_weight_conversions(
        self, weight_conversions: list[Any], *_: Any, **__: Any
    ) -> list[Any]:
        if not self.pre_quantized:
            return weight_conversions
        if self._checkpoint is None:
            return []  # load_pretrained passes whole tensors under the model's names
        places = places_of(self._checkpoint.parts, self._model, weight_conversions)
        parts = ["weight" + suffix for suffix in _file.SUFFIXES]
        self._read = _Read(self._checkpoint, places)
        return [_Router(parts, "weight", [self._read])]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        # These hold open files, which cannot be copied with the model.
        read, self._read, self._checkpoint, self._model = self._read, None, None, None
        if error := (read or self._quantize).error:
            raise error
        if read:
            read.verify_the_rest()
        _check_shapes(model, self._shapes)
        for parameter in model.parameters():
            if isinstance(parameter, QuantizedTensor):
                parameter.requires_grad_(False)
        # Packed tensors are saved under the model's names; they cannot be split like plain ones.
        model._weight_conversions = []

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return without_packed(model.state_dict()), {}  # only the adapters are saved
        manifest = Manifest()
        entries = manifest.add(stored_state(model))
        return entries, manifest.metadata()

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_model(model)
        return model if dtype in (None, model.dtype) else model.to(dtype)


def register() -> None:
    register_quantization_config(METHOD)(FewbitsConfig)
    register_quantizer(METHOD)(FewbitsQuantizer)
    register_with_peft()
