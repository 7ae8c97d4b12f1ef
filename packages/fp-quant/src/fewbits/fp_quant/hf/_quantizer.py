"""The HfQuantizer that from_pretrained calls to quantize weights, or to read packed ones."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers.auto import register_quantization_config, register_quantizer

from fewbits.kernels import Scheme

from .._io import tensor_file
from .._io.folder.manifest import METHOD
from .._io.folder.reader import Checkpoint, check_unquantized
from .._slots import install_quantized, slots_of, tied_groups
from .._tensor.quantized import QuantizedTensor, matrix_shape, swap_last
from .._weights.choices import Choice
from .._weights.dequantize import dequantize_weights
from ._config import FewbitsConfig, plan
from ._internals import WEIGHT_CONVERSIONS
from ._loading import loaded_dtype
from ._model_patches import SavingQuantizer, prepare_model, restore_model
from ._names import add_pre_quant_scales, places_of
from ._peft.adapters import register_with_peft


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


def _packed_element_size(scheme: Scheme, shape: torch.Size, transposed: bool) -> float:
    matrix = matrix_shape(swap_last(shape, transposed))
    scales = math.prod(scheme.scales_shape(*matrix)) * scheme.scale_dtype.itemsize
    return (math.prod(scheme.codes_shape(*matrix)) + scales) / max(shape.numel(), 1)


class _Operation(ConversionOps):
    # Raised after loading, since transformers would replace it by one that hides the cause.
    error: Exception | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> _Operation:
        return self  # transformers copies a converter for each entry that it matches


class _Quantize(_Operation):
    def __init__(self, choices: dict[str, Choice]) -> None:
        self.choices = choices
        # Weights that are loaded unquantized until the rest of those that share their scale are.
        self.waiting: dict[tuple[str, ...], dict[str, Tensor]] = {}

    def convert(self, input_dict: dict[str, Any], model: Any, **_: Any) -> dict[str, Tensor]:
        results = {n: t[0] if isinstance(t, list) else t for n, t in input_dict.items()}
        for name in results.keys() & self.choices.keys():
            if results[name].shape != model.get_parameter(name).shape:
                del self.choices[name]  # transformers checks only unquantized weights' shapes
                continue
            sharers = self.choices[name].shares_with
            self.waiting.setdefault(sharers, {})[name] = results[name]
            if len(self.waiting[sharers]) >= len(sharers):
                results |= self.finish(sharers)
        return results

    def finish(self, sharers: tuple[str, ...]) -> dict[str, Tensor]:
        group, results = self.waiting.pop(sharers), {}
        for name, weight in group.items() if self.error is None else ():
            try:
                choice = self.choices[name].given(group.values())
                results[name] = _frozen(choice.quantize("from_pretrained", name, weight))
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
        """Verifies the checksums of the tensors that the model did not load."""
        for name in self._unread:
            self._checkpoint.read(name)


class _Router(WeightConverter):
    """Matches a folder's entries by look-up; a pattern for each would take quadratic time."""

    __slots__ = ()

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        read: _Read = self.operations[0]
        return read.routes.get(source_key, (source_key, None))


class FewbitsQuantizer(SavingQuantizer):
    _checkpoint: Checkpoint | None = None
    _model: Any = None
    _read: _Read | None = None

    def __init__(self, quantization_config: FewbitsConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._quantize = _Quantize({})
        self._shapes: dict[str, torch.Size] = {}
        self._stored_layouts: dict[str, Any] = {}

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """transformers calls this again with the map that it infers for "auto"."""
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "from_pretrained: quantized weights cannot be offloaded while loading, but the "
                f"device_map uses {sorted(places)}. Raise max_memory or change the device_map, or "
                "load on the CPU and then call accelerate.cpu_offload."
            )

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """Lets device_map="auto" plan with packed sizes."""
        if choice := self._quantize.choices.get(param_name):
            return _packed_element_size(choice.scheme, param.shape, choice.transposed)
        match self._stored_layouts.get(param_name):
            case {"scheme": str(scheme), "transposed": bool(transposed)} if param.ndim >= 2:
                return _packed_element_size(Scheme.parse(scheme), param.shape, transposed)
        return param.element_size()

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
        paths = [Path(file) for file in checkpoint_files or ()]
        if not self.pre_quantized:
            check_unquantized(paths, model.state_dict().keys())
            self._quantize.choices = plan(model, self.quantization_config).by_name()
        elif paths:
            config = {"quantization_config": self.quantization_config.to_dict()}
            self._checkpoint = Checkpoint(paths, config)
            add_pre_quant_scales(self._checkpoint, model)
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def update_weight_conversions(
        self, weight_conversions: list[Any], *_: Any, **__: Any
    ) -> list[Any]:
        if not self.pre_quantized:
            return weight_conversions
        if self._checkpoint is None:
            return []  # load_pretrained passes whole tensors under the model's names
        places = places_of(self._checkpoint.parts, self._model, weight_conversions)
        layouts = self._checkpoint.manifest.quantized if self._checkpoint.manifest else {}
        self._stored_layouts = {places[name]: layout for name, layout in layouts.items()}
        parts = ["weight" + suffix for suffix in tensor_file.SUFFIXES]
        self._read = _Read(self._checkpoint, places)
        return [_Router(parts, "weight", [self._read])]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        # These hold open files, which cannot be copied with the model.
        read, self._read, self._checkpoint, self._model = self._read, None, None, None
        for sharers in list(self._quantize.waiting):  # the checkpoint lacks one of them
            weights = self._quantize.finish(sharers)
            for group in tied_groups(slots_of(model, "from_pretrained")):
                for name in weights.keys() & {slot.name for slot in group}:
                    install_quantized(group, weights[name])
        if error := (read or self._quantize).error:
            raise error
        if read:
            read.verify_the_rest()
        _check_shapes(model, self._shapes)
        for parameter in model.parameters():
            if isinstance(parameter, QuantizedTensor):
                parameter.requires_grad_(False)
        # Packed tensors keep the model's names when saved, since transformers cannot split them.
        setattr(model, WEIGHT_CONVERSIONS, [])
        prepare_model(model)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_weights(model)
        restore_model(model)
        return model if dtype in (None, model.dtype) else model.to(dtype)


def register() -> None:
    register_quantization_config(METHOD)(FewbitsConfig)
    register_quantizer(METHOD)(FewbitsQuantizer)
    register_with_peft()
