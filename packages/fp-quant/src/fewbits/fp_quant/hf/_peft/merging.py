"""Merges a saved LoRA adapter into one weight at a time.

PEFT wraps a model that has no values, and does the arithmetic of each layer as its weight passes.
"""

from __future__ import annotations

import collections
import copy
import ctypes
import dataclasses
import functools
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners import trainable_tokens
from peft.tuners.lora import layer as lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ..._io.folder import files
from ..._io.folder.reader import Checkpoint
from ..._io.paths import is_file
from .base_record import CONFIG, NOTICE

_WEIGHTS, _PICKLED_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
# The others, such as PiSSA and LoftQ, change the base model's weights as well.
_INITIALIZATIONS = True, False, "gaussian", "eva", "orthogonal", "nora"
_UNMERGEABLE = "alora_invocation_tokens", "layer_replication", "use_qalora", "use_bdlora"
_UNMERGEABLE_CONFIGS = "arrow", "kasa", "megatron", "monteclora", "velora"
_LAYERS = lora.Linear, lora.Embedding, lora.Conv1d, lora.Conv2d, lora.Conv3d, lora.ParamWrapper
_COPY = ".modules_to_save.default"
_WRAPPING = re.compile(
    rf"^base_model\.model\.|(\.base_layer|\.token_adapter|\.original_module|{_COPY})\b"
)


def _read_config(folder: Path) -> Any:
    if not is_file(folder / CONFIG):
        raise ValueError(f"it has no {CONFIG}")
    settings = files.read_json(folder / CONFIG)
    if (kind := settings.get("peft_type")) != "LORA":
        raise ValueError(f"its peft_type is {kind!r}. Only LoRA is merged; use merge_and_unload")
    known = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    refused = {*_UNMERGEABLE, *(f"{name}_config" for name in _UNMERGEABLE_CONFIGS)}
    for name, value in settings.items():
        if value and name in refused:
            raise ValueError(f"its {name} cannot be merged into the weights here")
        if value and name not in known and not name.startswith(NOTICE):
            raise ValueError(f"this release of PEFT does not know its {name}. Upgrade PEFT")
    if (start := settings.get("init_lora_weights", True)) not in _INITIALIZATIONS:
        raise ValueError(
            f"its init_lora_weights={start!r} changed the base model too. Merge it with "
            "merge_and_unload, or save it with path_initial_model_for_weight_conversion"
        )
    unused = {"init_lora_weights": False, "auto_mapping": None, "base_model_name_or_path": None}
    return peft.LoraConfig(**{key: settings[key] for key in settings.keys() & known} | unused)


def _release_freed_memory() -> None:
    """glibc would keep the holes that a merge's temporaries leave among the output's tensors."""
    if trim := getattr(ctypes.pythonapi, "malloc_trim", None):
        trim(0)


class SavedAdapter:
    """An adapter's folder. Every value is checked once, and then read again when it is needed."""

    def __init__(self, folder: Path, allow_pickle: bool) -> None:
        self.config = _read_config(folder)
        paths = [folder / name for name in (_WEIGHTS, _PICKLED_WEIGHTS) if is_file(folder / name)]
        if not paths:
            raise ValueError(f"it has no {_WEIGHTS}")
        self.checkpoint = Checkpoint(paths[:1], {}, allow_pickle)
        self.empty: dict[str, Tensor] = {}
        for name in self.checkpoint.parts:
            if not (tensor := self.checkpoint.read(name)).isfinite().all():
                raise ValueError(f"{name!r} holds NaN or infinite values")
            self.empty[name] = tensor.to("meta")
        if not self.empty:
            raise ValueError(f"its {paths[0].name} holds no tensors")

    def shape_of(self, name: str) -> torch.Size | None:
        """For a tensor of the model that the adapter stores whole."""
        return next((t.shape for n, t in self.empty.items() if _WRAPPING.sub("", n) == name), None)

    def readers(self, model: Any) -> dict[str, Callable[[], Tensor]]:
        """By the names in PEFT's model, which follow transformers' renaming and fusing."""

        def translated(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            result: dict[str, Tensor] = {}
            model.load_state_dict = lambda state, **_: result.update(state)
            try:
                peft.set_peft_model_state_dict(model, tensors)
            except KeyError as error:
                raise ValueError(f"it lacks {error}") from None
            return result

        stored = {id(tensor): name for name, tensor in self.empty.items()}
        empty, read = translated(self.empty), self.checkpoint.read
        if all(id(tensor) in stored for tensor in empty.values()):
            return {name: functools.partial(read, stored[id(t)]) for name, t in empty.items()}
        # PEFT joins the tensors of an adapter that was made when each expert was a module.
        return {n: t.clone for n, t in translated({n: read(n) for n in self.empty}).items()}


def _put(module: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(path), attribute, nn.Parameter(tensor, requires_grad=False))


class Merger:
    """Raises ValueError unless the adapter fits the model. Tensors go by the model's names."""

    def __init__(self, adapter: SavedAdapter, skeleton: Any) -> None:
        try:
            with warnings.catch_warnings(), torch.device("meta"):
                warnings.simplefilter("ignore")  # of tied weights and layouts, which we handle
                model = peft.get_peft_model(copy.deepcopy(skeleton), copy.deepcopy(adapter.config))
        except ValueError as error:
            raise ValueError(
                f"the model has no place for {min(adapter.empty)!r}: {error}"
            ) from None
        self._model, self._readers = model, adapter.readers(model)
        state, own = model.state_dict(), skeleton.state_dict()
        for path, layer in model.named_modules():
            if getattr(layer, "tied_adapter", None):  # a second copy, if embeddings were saved too
                self._readers.pop(f"{path}.trainable_tokens_delta", None)
        for name, read in self._readers.items():
            if name not in state:
                raise ValueError(f"the model has no place for {name!r}")
            if (shape := read().shape) != state[name].shape:
                raise ValueError(
                    f"{name!r} has shape {tuple(shape)}, but the model needs "
                    f"{tuple(state[name].shape)}"
                )
        stored = {name: _WRAPPING.sub("", name) for name in self._readers}
        # A trained copy replaces its module alone. A stored base weight also reaches its ties.
        self._copies = {to: name for name, to in stored.items() if to in own and _COPY in name}
        self._bases = {to: name for name, to in stored.items() if to in own and _COPY not in name}
        for target, source in skeleton.all_tied_weights_keys.items():
            for one, other in (target, source), (source, target):
                if one in self._bases:
                    self._bases.setdefault(other, self._bases[one])
        self._layers: dict[str, list[tuple[str, Any]]] = collections.defaultdict(list)
        for path, layer in model.named_modules():
            if isinstance(layer, BaseTunerLayer) and ".original_module" not in path:
                self._add(path, layer)
        self.changed = {*self._copies, *self._bases, *self._layers}

    def _add(self, path: str, layer: Any) -> None:
        base, name = layer.get_base_layer(), _WRAPPING.sub("", path)
        if isinstance(layer, trainable_tokens.TrainableTokensLayer):
            if max(layer.token_indices["default"]) >= len(base.weight):
                raise ValueError(f"its trainable tokens are past the end of '{name}.weight'")
        elif not isinstance(layer, _LAYERS):
            raise ValueError(f"it adapts {name!r}, a {type(base).__name__}. Use merge_and_unload")
        if hasattr(base, "pre_quant_scale"):
            raise ValueError(f"{name!r} scales its input for AWQ. Start from the original model")
        if lacking := [n for n in self._parts(path, layer) if n not in self._readers]:
            raise ValueError(f"it lacks {lacking[0]!r}")
        self._layers[f"{name}.{getattr(layer, 'parameter_name', 'weight')}"].append((path, layer))
        if getattr(layer, "lora_bias", {}).get("default"):
            if base.bias is None:
                raise ValueError(f"it has lora_bias, but {name!r} has no bias to merge that into")
            self._layers[f"{name}.bias"].append((path, layer))

    def _parts(self, path: str, layer: Any) -> list[str]:
        """The names of the layer's own parameters. Tied trainable tokens have another layer's."""
        if tied := getattr(layer, "tied_adapter", None):
            path = next(name for name, module in self._model.named_modules() if module is tied)
        names = (name for name, _ in layer.named_parameters() if "base_layer." not in name)
        return [f"{path}.{name}" for name in names]

    def replaces(self, name: str) -> bool:
        return name in self._copies or name in self._bases

    @torch.no_grad()
    def merged(self, name: str, tensor: Tensor) -> Tensor:
        """May overwrite the tensor, and keeps its dtype."""
        if stored := self._copies.get(name) or self._bases.get(name):
            tensor = self._readers[stored]().to(tensor.dtype)
        attribute = name.rpartition(".")[2]
        for path, layer in self._layers.get(name, ()):
            base, parts = layer.get_base_layer(), self._parts(path, layer)
            for part in parts:  # in fp32 at least, as PEFT loads them
                value = self._readers[part]()
                _put(self._model, part, value.to(torch.promote_types(value.dtype, torch.float32)))
            if attribute == "bias":
                tensor += layer.lora_B["default"].bias * layer.scaling["default"]
            else:
                if getattr(base, "bias", None) is not None:  # merge() adds lora_bias to it
                    _put(base, "bias", torch.zeros(base.bias.shape))
                _put(base, attribute, tensor)
                layer.merge(adapter_names=["default"])
                layer.merged_adapters.clear()
                tensor = getattr(base, attribute).data
                _put(base, attribute, tensor.to("meta"))
            for part in parts:
                _put(self._model, part, self._model.get_parameter(part).to("meta"))
        _release_freed_memory()
        return tensor
