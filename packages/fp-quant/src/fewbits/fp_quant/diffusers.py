"""diffusers. Importing this registers FewbitsConfig; it needs the ``diffusers`` extra."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import DiffusersQuantizer, PipelineQuantizationConfig, auto
from torch import Tensor, nn

from . import hf
from ._frameworks.saving import any_quantized, shallow_copy
from ._internals import modules_kept_in_fp32
from ._io.folder.manifest import METHOD, Manifest
from ._io.folder.reader import Checkpoint
from ._io.folder.writer import updating
from ._tensor.quantized import QuantizedTensor
from ._weights.choices import Choice
from ._weights.dequantize import dequantize_weights
from .hf._config import plan
from .hf._internals import DIFFUSERS_CONFIG
from .hf._model_patches import check_savable, prepare_model

__all__ = ["FewbitsConfig"]

_AUTOENCODER = re.compile("vae|vq|vocoder")


class _Method(str):
    """diffusers expects a member of its own enum."""

    value = METHOD


class FewbitsConfig(hf.FewbitsConfig, PipelineQuantizationConfig):
    """Makes the ``from_pretrained`` of a diffusers model quantize each weight as it is read.

    The arguments are those of ``quantize_model``. Layers that the model keeps in fp32 are left
    alone. Given to a pipeline, it applies to each diffusers model in it but the autoencoders. In
    the ``quant_mapping`` of a ``PipelineQuantizationConfig``, it serves text encoders too.
    """

    @property
    def quant_method(self) -> str:
        return _Method(METHOD)

    @quant_method.setter
    def quant_method(self, _: str) -> None:
        pass

    def _resolve_quant_config(self, is_diffusers: bool = True, module_name: str = "") -> Any:
        return self if is_diffusers and not _AUTOENCODER.search(module_name) else None


def _drop_config(model: Any) -> None:
    settings = {key: value for key, value in model.config.items() if key != "quantization_config"}
    vars(model)[DIFFUSERS_CONFIG] = FrozenDict(settings)


class _Quantizer(DiffusersQuantizer):
    is_serializable = is_trainable = is_compileable = use_keep_in_fp32_modules = True
    supports_parallel_loading = False

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._checkpoint: Checkpoint | None = None
        self._choices: dict[str, Choice] = {}
        # Weights wait, unquantized, for the rest of those that share their global scale.
        self._waiting: dict[tuple[str, ...], dict[str, Tensor]] = {}

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(
                "from_pretrained: quantized weights cannot be offloaded to the disk while loading. "
                "Change the device_map, or load on the CPU and then offload."
            )

    def maybe_update_loaded_keys(self, loaded_keys: list[str], files: list[str]) -> list[str]:
        if not self.pre_quantized:
            return loaded_keys
        config = {"quantization_config": self.quantization_config.to_dict()}
        self._checkpoint = Checkpoint([Path(file) for file in files], config)
        return list(self._checkpoint.parts)

    def maybe_update_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Takes a shard's tensors from our reader, which verifies them."""
        if (saved := self._checkpoint) is None:
            return state_dict
        return {name: saved.read(name) for name in state_dict if name in saved.parts}

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        if self._checkpoint is None:  # from_single_file says pre_quantized of any file
            kept = set(modules_kept_in_fp32(model))
            choices = plan(model, self.quantization_config).by_name()
            self._choices = {n: c for n, c in choices.items() if kept.isdisjoint(n.split("."))}

    def check_if_quantized_param(
        self, model: Any, value: Tensor, name: str, *_: Any, **__: Any
    ) -> bool:
        return isinstance(value, QuantizedTensor) or name in self._choices

    def check_quantized_param_shape(self, name: str, expected: Tensor, value: Tensor) -> None:
        """diffusers calls it if they differ."""
        raise ValueError(
            f"from_pretrained: {name!r} has shape {tuple(value.shape)} in the checkpoint, but the "
            f"config implies {tuple(expected.shape)}."
        )

    def create_quantized_param(
        self, model: Any, value: Tensor, name: str, device: Any, *_: Any, **options: Any
    ) -> None:
        group = {name: value.to(device)}
        if name in self._choices:
            if value.element_size() == 1:  # diffusers leaves float8 as it is for a quantizer
                group[name] = group[name].to(options.get("dtype") or torch.get_default_dtype())
            sharers = self._choices[name].shares_with
            self._waiting.setdefault(sharers, {}).update(group)
            if len(self._waiting[sharers]) < len(set(sharers) & self._choices.keys()):
                return
            plain = self._waiting.pop(sharers)
            choices = {n: self._choices[n].given(plain.values()) for n in plain}
            group = {n: choices[n].quantize("from_pretrained", n, plain[n]) for n in plain}
        for each, weight in group.items():
            path, attribute = each.rpartition(".")[::2]
            setattr(model.get_submodule(path), attribute, nn.Parameter(weight, requires_grad=False))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        saved, self._checkpoint = self._checkpoint, None  # its open files cannot be copied
        wanted = saved.manifest.quantized if saved and saved.manifest else self._choices
        for name, weight in model.named_parameters():
            if weight.is_meta and not hasattr(model, "hf_device_map"):
                raise ValueError(f"from_pretrained: the checkpoint lacks {name!r}.")
            if name in wanted and not isinstance(weight, QuantizedTensor):
                raise ValueError(
                    f"from_pretrained: {name!r} was not quantized, because the checkpoint lacks it "
                    "or offload_state_dict is set."
                )
        prepare_model(model)

    def _dequantize(self, model: Any) -> Any:
        dequantize_weights(model)
        _drop_config(model)
        vars(model).pop("quantization_method", None)
        return model

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Tensor], safe_serialization: bool = False
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        manifest = Manifest()
        return manifest.add(state_dict), manifest.metadata()

    def save_packed(self, save: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands around the model's save_pretrained. A failure leaves the folder as it was."""
        call = inspect.signature(save).bind(model, *args, **kwargs)
        options, stand_in = call.arguments, shallow_copy(model)
        if not any_quantized(model.parameters()):  # as after fusing an adapter into every layer
            _drop_config(stand_in)
            del stand_in.hf_quantizer
            return save(stand_in, *args, **kwargs)
        if not options.get("safe_serialization", True) or options.get("use_flashpack"):
            raise ValueError("save_pretrained: quantized weights are saved only as safetensors.")
        check_savable(model.state_dict())
        stand_in.register_to_config(quantization_config=self.quantization_config)
        folder = Path(options["save_directory"])
        if options.get("push_to_hub"):  # the upload is named after the folder
            options.setdefault("kwargs", {}).setdefault("repo_id", folder.name)
        with updating(folder) as draft:
            options |= {"self": stand_in, "save_directory": os.fspath(draft)}
            return save(*call.args, **call.kwargs)


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = FewbitsConfig
auto.AUTO_QUANTIZER_MAPPING[METHOD] = _Quantizer
