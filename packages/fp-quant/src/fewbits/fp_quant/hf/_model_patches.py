"""A transformers model's own save_pretrained and load_state_dict, with quantized weights."""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers import HfQuantizer

from .._frameworks.saving import any_quantized, shallow_copy, wrap_dequantizing_saves, wrap_method
from .._internals import load_state_dict_pre_hooks
from .._io import tensor_file
from .._io.folder.manifest import Manifest
from .._io.folder.writer import updating
from .._tensor.quantized import QuantizedTensor
from ._config import config_of, drop_quantization, is_ours, schemes_of
from ._experts import use_default_experts, use_grouped_experts
from ._internals import WEIGHT_CONVERSIONS, has_own_adapters, names_never_saved
from ._peft.adapters import adapt_wrappers, without_packed
from ._peft.base_record import record_base


def check_savable(state: dict[str, Tensor]) -> None:
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise ValueError(f"save_pretrained: {name!r} is not a tensor with values.")
        if hasattr(tensor, "device_mesh"):
            raise ValueError(f"save_pretrained: {name!r} is sharded. Pass the full state_dict.")
        if ".base_layer." in name:
            raise ValueError("save_pretrained: the model has adapters. Merge or unload them first.")


def stored_state(model: Any, state: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
    """The state dict with one name for each tied tensor, chosen as transformers does."""
    state = model.state_dict() if state is None else state
    ignored = set(names_never_saved(model))
    stand_ins = {
        name: tensor.packed.codes if isinstance(tensor, QuantizedTensor) else tensor
        for name, tensor in state.items()
        if name not in ignored
    }
    check_savable(stand_ins)
    return {name: state[name] for name in remove_tied_weights_from_state_dict(stand_ins, model)}


def mark_unquantized(model: Any) -> None:
    """Undoes what from_pretrained notes on a quantized model."""
    for name in "hf_quantizer", "quantization_method", WEIGHT_CONVERSIONS:
        vars(model).pop(name, None)
    model.is_quantized = False
    drop_quantization(model.config)


class SavingQuantizer(HfQuantizer):
    """The half of the plug-in that save_pretrained calls."""

    is_trainable = True
    # If set, it is saved in place of the model's own state dict.
    state: dict[str, Tensor] | None = None

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if has_own_adapters(model):
            # Only the adapters are saved.
            return without_packed(self.state or model.state_dict()), {}
        manifest = Manifest()
        entries = manifest.add(stored_state(model, self.state))
        return entries, manifest.metadata()


def _as_saved(model: Any, state: dict[str, Tensor] | None) -> Any:
    """A stand-in whose config and quantizer describe the weights that the model has now."""
    stand_in = shallow_copy(model)
    stand_in.config = copy.deepcopy(model.config)
    mark_unquantized(stand_in)
    if schemes_of(tensors := list(model.parameters() if state is None else state.values())):
        stand_in.config.quantization_config = config_of(model, tensors)
        stand_in.hf_quantizer = SavingQuantizer(stand_in.config.quantization_config)
        stand_in.hf_quantizer.state = state
        setattr(stand_in, WEIGHT_CONVERSIONS, [])
    return stand_in


def _save(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    quantization = getattr(model.config, "quantization_config", None)
    if not (is_ours(quantization) or any_quantized(model.parameters())):
        return original(model, *args, **kwargs)
    if not isinstance(getattr(model, "hf_quantizer", None), SavingQuantizer | None):
        raise ValueError(
            "save_pretrained: a folder cannot hold weights of both fewbits and "
            f"{type(model.hf_quantizer).__name__}. Call dequantize_model first."
        )
    call = inspect.signature(original).bind(model, *args, **kwargs)
    options = call.arguments
    folder = Path(options["save_directory"])
    options["self"] = _as_saved(model, options.get("state_dict"))
    if options.get("push_to_hub"):  # the upload is named after the folder
        options.setdefault("kwargs", {}).setdefault("repo_id", folder.name)
    with updating(folder) as draft:
        options["save_directory"] = os.fspath(draft)
        result = original(*call.args, **call.kwargs)
        record_base(model, draft)
    return result


def _wrap_saves() -> None:
    wrap_method("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", _save)
    wrap_dequantizing_saves()


def _with_one_global_scale(name: str, weight: QuantizedTensor, entries: Any) -> QuantizedTensor:
    """Older releases stored a stack of experts so, and the model takes those very values."""
    layout = tensor_file.layouts_of({name: weight})[name]
    if layout.pop("global_scale_shape", None):
        with contextlib.suppress(ValueError):
            return tensor_file.take_quantized(name, layout, entries)
    raise RuntimeError(
        f"load_state_dict: the packed {name!r} of the checkpoint differs from the model's. Load "
        "the checkpoint's folder with from_pretrained."
    )


class _AcceptSavedEntries:
    """The Trainer resumes by giving load_state_dict a folder's entries, without their layouts.

    Training does not change a packed weight, so it is enough to check that these are the model's.
    """

    def __call__(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, weight in model.named_parameters(prefix.rstrip("."), remove_duplicate=False):
            if not isinstance(weight, QuantizedTensor):
                continue
            entries = {
                name + suffix: entry.to(weight.device)
                for suffix in tensor_file.SUFFIXES
                if type(entry := state.get(name + suffix)) is Tensor and entry.dtype == torch.uint8
            }
            if not entries:
                continue
            own = {name + end: part for end, part in tensor_file.packed_entries(weight).items()}
            stored: Tensor = weight
            if not all(key in own and torch.equal(it, own[key]) for key, it in entries.items()):
                stored = _with_one_global_scale(name, weight, dict(entries))
            for key in entries:
                del state[key]
            if name in entries:
                state[name] = stored

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_hook, ()


def _unpickle_hook() -> _AcceptSavedEntries:
    """Lets the process that unpickles a model save it. Pickles hold this function's name."""
    _wrap_saves()
    return _AcceptSavedEntries()


def _hooks_of(model: nn.Module) -> list[int]:
    hooks = load_state_dict_pre_hooks(model).items()
    return [key for key, each in hooks if type(getattr(each, "hook", None)) is _AcceptSavedEntries]


def prepare_model(model: nn.Module) -> None:
    """Lets a model with quantized weights be saved and resumed, and its adapters be merged."""
    _wrap_saves()
    adapt_wrappers(model)
    use_grouped_experts(model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and not _hooks_of(module):
            module.register_load_state_dict_pre_hook(_AcceptSavedEntries())


def restore_model(model: nn.Module) -> None:
    """Removes our hooks and quantizer from a model that has no quantized weight left."""
    use_default_experts(model)
    for module in model.modules():
        for key in _hooks_of(module):
            del load_state_dict_pre_hooks(module)[key]
        if isinstance(vars(module).get("hf_quantizer"), SavingQuantizer):
            mark_unquantized(module)
