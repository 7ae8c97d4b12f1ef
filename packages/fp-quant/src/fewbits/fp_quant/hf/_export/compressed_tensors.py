"""Writes a transformers model's tensors as compressed-tensors."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._io.folder.compressed_tensors_writer import (
    Kind,
    check_matrix,
    check_storable,
    config_of,
    entries_of,
)
from ..._io.folder.writer import ShardWriter
from ..._tensor.quantized import QuantizedTensor
from ..._weights.roles import OUTPUT_LAYER, roles_of
from .._names import Outgoing
from .vllm import objections

Stream = Iterable[tuple[str, Tensor]]


def _check_layer(model: Any, name: str) -> None:
    module = model.get_submodule(name.rpartition(".")[0])
    ties = model.all_tied_weights_keys
    is_tied = name in ties or name in ties.values()
    if is_tied or not (isinstance(module, nn.Linear) or model.get_parameter(name).ndim == 3):
        raise ValueError(
            f"compressed-tensors holds only untied nn.Linear weights and experts, but {name!r} is "
            f"{'tied' if is_tied else f'in a {type(module).__name__}'}. Skip it, or use the "
            "fewbits format."
        )


def _quantized(model: Any, tensors: Stream) -> tuple[dict[str, Kind], dict[str, object]]:
    """Each quantized weight's kind, and the scale that it must share with those it joins."""
    scales: dict[str, object] = {}
    kinds, parameters = {}, dict(model.named_parameters(remove_duplicate=False))
    for name, tensor in tensors:
        if isinstance(tensor, QuantizedTensor) and name in parameters:
            kinds[name] = kind = Kind.of(tensor)
            # With FP8 activations, vLLM rounds weights again to the largest scale in their group.
            is_whole = kind.activations and kind.scheme.block == (None, None)
            scale = tensor.packed.scales if is_whole else tensor.packed.global_scale
            scales[name] = None if scale is None else tuple(scale.flatten().tolist())
    return kinds, scales


def check_export(model: Any, tensors: Stream, planned: Mapping[str, Kind]) -> None:
    """Raises for what the format cannot hold, and warns of what its readers would get wrong.

    ``tensors`` holds the weights that are quantized already, and ``planned`` those that will be.
    """
    kinds, scales = _quantized(model, tensors)
    kinds |= planned
    outgoing = Outgoing(model)
    for name, kind in kinds.items():
        _check_layer(model, name)
        shape = model.get_parameter(name).shape
        for stored_name, stored in outgoing.add(name, torch.empty(shape, device="meta")).items():
            check_matrix(stored_name, stored)
            check_storable(stored_name, kind, stored.shape[-1])
    problems = list(objections(model, kinds, scales))
    if any(
        k.scheme.has_global_scale and model.get_parameter(n).ndim == 3 for n, k in kinds.items()
    ):
        problems.append(
            "transformers 5.27 ignores the global scales of NVFP4 experts, and then gives wrong "
            "results. In Python, read this folder with fewbits.fp_quant.hf.load_pretrained."
        )
    for problem in problems:
        warnings.warn(problem, stacklevel=3)


def write_compressed_tensors(model: Any, tensors: Stream, shards: ShardWriter) -> dict[str, Any]:
    """Returns the quantization config."""
    outgoing, modules, roles = Outgoing(model), dict(model.named_modules()), roles_of(model)
    unquantized = {name for name, module in modules.items() if isinstance(module, nn.Linear)}
    targets: dict[Kind, set[str]] = {}
    heads, strays, state = set(), [], model.state_dict().keys()
    for name, tensor in tensors:
        layer, _, attribute = name.rpartition(".")
        module = modules.get(layer)
        # vLLM refuses a tensor that it has no place for, such as the scales of FP8 training.
        is_scale = attribute.startswith("scaling_")
        is_unused = name not in state and (is_scale or isinstance(module, nn.Linear))
        if is_unused or (is_scale and hasattr(module, "scaling_metas")):
            strays.append(name)
            continue
        for stored_name, stored in outgoing.add(name, tensor).items():
            names = {layer, stored_name.removesuffix(".weight")}
            if isinstance(stored, QuantizedTensor):
                check_matrix(stored_name, stored)
                check_storable(stored_name, Kind.of(stored), stored.shape[-1])
                shards.add(entries_of(stored_name, stored))
                targets.setdefault(Kind.of(stored), set()).update(names)
                unquantized.discard(layer)
                heads |= names if module and roles.get(module) == OUTPUT_LAYER else set()
                continue
            shards.add({stored_name: stored})
            # A server may have a linear layer where transformers has another, as for routers.
            if stored.ndim == 2 and not isinstance(module, nn.Embedding):
                unquantized.add(stored_name.removesuffix(".weight"))
    outgoing.finish()
    if strays:
        warnings.warn(
            f"Left out {len(strays)} tensors that inference does not use, such as {strays[0]!r}.",
            stacklevel=4,
        )
    return config_of(targets, heads, unquantized)
