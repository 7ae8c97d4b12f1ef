"""A transformers model's own save_pretrained and load_state_dict, with quantized weights."""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .._frameworks.saving import any_quantized, shallow_copy, support_frameworks
from .._io import tensor_file
from .._tensor.quantized import QuantizedTensor
from ._config import config_of, is_ours, schemes_of
from ._peft.adapters import equip_wrappers
from ._peft.base_record import record_base
from ._quantizer import FewbitsQuantizer, mark_unquantized


def _weights_of(path: Path) -> frozenset[str]:
    """The same for a file of weights, its shards and their index, but not for another variant."""
    return frozenset(re.sub(r"-\d{5}-of-\d{5}|\.index|\.json$", "", path.name).split("."))


@contextlib.contextmanager
def _adding_to(folder: Path) -> Iterator[Path]:
    """An empty folder whose files move into ``folder`` if the block succeeds."""
    if folder.is_file():
        raise FileExistsError(f"save_pretrained: {str(folder)!r} is a file. Give a folder.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(".tmp", ".", folder))
    try:
        yield draft
        names = {path.name for path in draft.iterdir()}
        # An old model.safetensors would be loaded in place of new shards.
        replaced = {_weights_of(path) for path in draft.glob("*.safetensors")}
        stale = [p for p in folder.iterdir() if p.name not in names and _weights_of(p) in replaced]
        for name in names:
            (draft / name).replace(folder / name)
        for path in stale:
            path.unlink(missing_ok=True)
        is_new = False
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new:
            with contextlib.suppress(OSError):  # another rank has written to it
                folder.rmdir()


def _as_saved(model: Any, state: dict[str, Tensor] | None) -> Any:
    """A stand-in whose config and quantizer describe the weights that the model has now."""
    twin = shallow_copy(model)
    twin.config = copy.deepcopy(model.config)
    mark_unquantized(twin)
    if schemes := schemes_of(model.parameters() if state is None else state.values()):
        twin.config.quantization_config = config_of(model, schemes)
        twin.hf_quantizer = FewbitsQuantizer(twin.config.quantization_config, state=state)
        twin._weight_conversions = []
    return twin


def save(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    quantization = getattr(model.config, "quantization_config", None)
    if not (is_ours(quantization) or any_quantized(model.parameters())):
        return original(model, *args, **kwargs)
    if not isinstance(getattr(model, "hf_quantizer", None), FewbitsQuantizer | None):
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
    with _adding_to(folder) as draft:
        options["save_directory"] = os.fspath(draft)
        result = original(*call.args, **call.kwargs)
        record_base(model, draft)
    return result


class _AcceptSavedEntries:
    """The Trainer resumes by giving load_state_dict a folder's entries, without their layouts.

    Training does not change a packed weight, so it is enough to check that these are the model's.
    """

    def __call__(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, weight in model.named_parameters(prefix.rstrip("."), remove_duplicate=False):
            if not isinstance(weight, QuantizedTensor):
                continue
            for suffix, part in zip(tensor_file.SUFFIXES, weight._parts(), strict=False):
                entry = state.get(name + suffix)
                if not isinstance(entry, Tensor) or entry.dtype != torch.uint8:
                    continue
                if not torch.equal(entry, part.reshape(-1).view(torch.uint8).to(entry.device)):
                    raise RuntimeError(
                        f"load_state_dict: the packed {name!r} of the checkpoint differs from the "
                        "model's. Load the checkpoint's folder with from_pretrained."
                    )
                del state[name + suffix]
                if not suffix:
                    state[name] = weight

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_hook, ()


def _unpickle_hook() -> _AcceptSavedEntries:
    """A model that is sent to another process can be saved there too. Pickles name this."""
    support_frameworks()
    return _AcceptSavedEntries()


def _hooks_of(model: nn.Module) -> list[int]:
    hooks = model._load_state_dict_pre_hooks.items()
    return [key for key, each in hooks if type(getattr(each, "hook", None)) is _AcceptSavedEntries]


def equip(model: nn.Module) -> None:
    equip_wrappers(model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and not _hooks_of(module):
            module.register_load_state_dict_pre_hook(_AcceptSavedEntries())


def unequip(model: nn.Module) -> None:
    for module in model.modules():
        for key in _hooks_of(module):
            del module._load_state_dict_pre_hooks[key]
        if isinstance(vars(module).get("hf_quantizer"), FewbitsQuantizer):
            mark_unquantized(module)
