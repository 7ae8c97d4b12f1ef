"""Writes a model's tensors as a fewbits or a compressed-tensors folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Literal, get_args

import transformers

from .._io.folder import files
from .._io.folder.compressed_tensors_writer import Kind
from .._io.folder.writer import ShardWriter, staging, write_json
from .._tensor.quantized import QuantizedTensor
from .._validation import name_of
from ._config import config_for_schemes
from ._export.card import write_card
from ._export.compressed_tensors import Stream, check_export, write_compressed_tensors
from ._model_patches import stored_state

Format = Literal["fewbits", "compressed-tensors"]


def write_weights(
    model: Any, tensors: Stream, shards: ShardWriter, format: Format
) -> tuple[dict[str, Any], list[Kind]]:
    """Returns the quantization config, and the kind of each quantized weight."""
    kinds: list[Kind] = []

    def noted() -> Stream:
        for name, tensor in tensors:
            if isinstance(tensor, QuantizedTensor):
                kinds.append(Kind.of(tensor))
            yield name, tensor
        if not kinds:
            raise ValueError("The model has no quantized weight to save.")

    if format == "fewbits":
        for name, tensor in noted():
            shards.add({name: tensor})
        rounded = (kind.activations for kind in kinds if kind.activations)
        config = config_for_schemes((k.scheme for k in kinds), next(rounded, None)).to_dict()
    else:
        config = write_compressed_tensors(model, noted(), shards)
    shards.finish()
    return config, kinds


def write_config(folder: Path, config: dict[str, Any], quantization: dict[str, Any]) -> None:
    config = config | {"quantization_config": quantization}
    config.pop(files.WEIGHTS_SETTING, None)  # the shards have new names
    config.pop("compression_config", None)  # where early compressed-tensors had its settings
    if isinstance(inner := config.get("text_config"), dict):
        config["text_config"] = {k: v for k, v in inner.items() if k != "quantization_config"}
    write_json(folder / files.CONFIG, config)


def save_pretrained(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    format: Format = "fewbits",
    overwrite: bool = False,
) -> None:
    """Saves a transformers model with quantized weights, however it came by them.

    The folder appears only when it is whole. One that has files raises FileExistsError, unless it
    holds a model and ``overwrite`` is set; then all of it is replaced. It gets a model card.
    Save the tokenizer or the processor after.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"save_pretrained: the model must be a PreTrainedModel, not {type(model).__name__}."
        )
    if format not in get_args(Format):
        raise ValueError(f"save_pretrained: format must be in {get_args(Format)}, not {format!r}.")
    with staging(Path(folder), overwrite) as draft:
        tensors = stored_state(model).items()
        if format == "compressed-tensors":
            check_export(model, tensors, {})
        quantization, kinds = write_weights(model, tensors, ShardWriter(draft), format)
        model.config.save_pretrained(draft)
        config = files.read_json(draft / files.CONFIG)
        config["architectures"] = [type(model).__name__]
        config["dtype"] = name_of(model.dtype)
        write_config(draft, config, quantization)
        call = f"fewbits.fp_quant.hf.save_pretrained(model, folder, format={format!r})"
        write_card(draft, model.name_or_path, format, kinds, call)
        if model.can_generate():
            model.generation_config.save_pretrained(draft)
        if model.is_remote_code():
            transformers.dynamic_module_utils.custom_object_save(model, draft)
