"""Writes a model's tensors as a fewbits or a compressed-tensors folder."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, get_args

import transformers
from torch import Tensor, nn

from fewbits.kernels import Scheme

from .._io.folder import files
from .._io.folder.compressed_tensors_writer import Encoder
from .._io.folder.writer import ShardWriter, staging, write_json
from .._tensor.quantized import QuantizedTensor
from .._validation import name_of
from ._config import activations_of, config_for_schemes
from ._model_patches import stored_state
from ._names import Outgoing

Format = Literal["fewbits", "compressed-tensors"]
Stream = Iterable[tuple[str, Tensor]]


def check_layer_kind(model: Any, name: str) -> None:
    """compressed-tensors takes untied linear layers, and experts that are stored as such."""
    module = model.get_submodule(name.rpartition(".")[0])
    ties = model.all_tied_weights_keys
    is_tied = name in ties or name in ties.values()
    if is_tied or not (isinstance(module, nn.Linear) or model.get_parameter(name).ndim == 3):
        raise ValueError(
            f"compressed-tensors holds only untied nn.Linear weights and experts, but {name!r} is "
            f"{'tied' if is_tied else f'in a {type(module).__name__}'}. Skip it, or use the "
            "fewbits format."
        )


def _write_compressed_tensors(model: Any, tensors: Stream, shards: ShardWriter) -> dict[str, Any]:
    outgoing, encoder, modules = Outgoing(model), Encoder(), dict(model.named_modules())
    unquantized = {name for name, module in modules.items() if isinstance(module, nn.Linear)}
    has_nvfp4_experts = False
    for name, tensor in tensors:
        layer = name.rpartition(".")[0]
        if isinstance(tensor, QuantizedTensor) and layer in modules:
            check_layer_kind(model, name)
            unquantized.discard(layer)
            has_nvfp4_experts |= tensor.ndim == 3 and tensor.scheme.has_global_scale
        for stored_name, stored in outgoing.add(name, tensor).items():
            shards.add(encoder.entries(stored_name, stored, layer))
            # A server may have a linear layer where transformers has another, as for routers.
            is_matrix = stored.ndim == 2 and not isinstance(modules.get(layer), nn.Embedding)
            if is_matrix and not isinstance(stored, QuantizedTensor):
                unquantized.add(stored_name.removesuffix(".weight"))
    outgoing.finish()
    if has_nvfp4_experts:
        warnings.warn(
            "transformers 5.27 ignores the global scales of NVFP4 experts, and then gives wrong "
            "results. In Python, read this folder with fewbits.fp_quant.hf.load_pretrained.",
            stacklevel=4,
        )
    if unshared := encoder.unshared_global_scales():
        warnings.warn(
            f"{unshared[0]!r} and the weights that vLLM joins with it have different global "
            "scales. transformers loads them correctly, but vLLM keeps one scale and loses "
            "accuracy. For vLLM, run fewbits-quant convert on the unquantized model.",
            stacklevel=4,
        )
    return encoder.config(unquantized)


def write_weights(
    model: Any, tensors: Stream, shards: ShardWriter, format: Format
) -> tuple[dict[str, Any], list[Scheme]]:
    """Returns the quantization config, and the scheme of each quantized weight."""
    schemes: list[Scheme] = []

    def noted() -> Stream:
        for name, tensor in tensors:
            if isinstance(tensor, QuantizedTensor):
                schemes.append(tensor.scheme)
            yield name, tensor
        if not schemes:
            raise ValueError("The model has no quantized weight to save.")

    if format == "fewbits":
        activations = None
        for name, tensor in noted():
            shards.add({name: tensor})
            activations = activations or activations_of([tensor])
        config = config_for_schemes(schemes, activations).to_dict()
    else:
        config = {"compressed-tensors": _write_compressed_tensors}[format](model, noted(), shards)
    shards.finish()
    return config, schemes


def write_config(folder: Path, config: dict[str, Any], quantization: dict[str, Any]) -> None:
    config = config | {"quantization_config": quantization}
    config.pop(files.WEIGHTS_SETTING, None)  # the shards have new names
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
    holds a model and ``overwrite`` is set; then all of it is replaced. Save the tokenizer after.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"save_pretrained: the model must be a PreTrainedModel, not {type(model).__name__}."
        )
    if format not in get_args(Format):
        raise ValueError(f"save_pretrained: format must be in {get_args(Format)}, not {format!r}.")
    with staging(Path(folder), overwrite) as draft:
        tensors = stored_state(model).items()
        quantization, _ = write_weights(model, tensors, ShardWriter(draft), format)
        model.config.save_pretrained(draft)
        config = files.read_json(draft / files.CONFIG)
        config["architectures"] = [type(model).__name__]
        config["dtype"] = name_of(model.dtype)
        write_config(draft, config, quantization)
        if model.can_generate():
            model.generation_config.save_pretrained(draft)
        if model.is_remote_code():
            transformers.dynamic_module_utils.custom_object_save(model, draft)
