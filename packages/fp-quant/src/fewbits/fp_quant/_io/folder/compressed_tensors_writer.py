"""Writes the entries and the config of compressed-tensors."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewbits.kernels import E4M3, Activations, Scheme

from ..._tensor.quantized import QuantizedTensor
from .layer_patterns import patterns_for, towers_among, under_any_prefix
from .layouts.compressed_tensors import COMPRESSED_TENSORS

_E4M3 = torch.float8_e4m3fn
_NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": str(_E4M3)}
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": str(torch.uint8)}
_WEIGHTS: dict[str, tuple[str, dict[str, Any]]] = {
    "nvfp4": ("nvfp4-pack-quantized", _NV),
    "mxfp4": ("mxfp4-pack-quantized", _MX),
    "mxfp6": ("mxfp6-pack-quantized", _MX),
    "mxfp8": ("mxfp8-quantized", _MX),
    "fp8": ("float-quantized", {"strategy": "channel"}),
    "fp8-tensor": ("float-quantized", {"strategy": "tensor"}),
    "fp8-block": ("float-quantized", {"strategy": "block", "block_structure": [128, 128]}),
}
_INPUTS: dict[str, dict[str, Any]] = {
    "fp8": {"num_bits": 8, "dynamic": True, "strategy": "token"},
    "fp8-block": {"num_bits": 8, "dynamic": True, "strategy": "group", "group_size": 128},
    "calibrated fp8": {"num_bits": 8, "dynamic": False, "strategy": "tensor"},
    "calibrated nvfp4": {"num_bits": 4, "dynamic": "local", **_NV},
    "mxfp4": {"num_bits": 4, "dynamic": True, **_MX},
    "mxfp8": {"num_bits": 8, "dynamic": True, **_MX},
}
_FLOAT = {"type": "float", "symmetric": True}


class Kind(NamedTuple):
    """What the layers of one config group have in common."""

    scheme: Scheme
    activations: Activations | None = None
    has_input_scale: bool = False

    @classmethod
    def of(cls, weight: QuantizedTensor) -> Kind:
        return cls(weight.scheme, weight.activations, weight.input_scale is not None)

    @property
    def inputs(self) -> str | None:
        return f"calibrated {self.activations}" if self.has_input_scale else self.activations

    def __str__(self) -> str:
        return f"{self.scheme} with {self.inputs} activations" if self.inputs else str(self.scheme)


def check_storable(name: str, kind: Kind, cols: int) -> None:
    if str(kind.scheme) not in _WEIGHTS:
        raise ValueError(
            f"{name!r} is {kind.scheme}, but compressed-tensors is written only for "
            f"{', '.join(_WEIGHTS)}. Choose one of those, or the fewbits format."
        )
    if kind.inputs == "nvfp4":
        raise ValueError(
            f"{name!r} has nvfp4 activations, whose global scale compressed-tensors needs measured "
            "in advance. Quantize it with --calibrate FILE or calibration=."
        )
    if kind.inputs and kind.inputs not in _INPUTS:
        raise ValueError(
            f"{name!r} has {kind.inputs} activations, which compressed-tensors rounds differently. "
            "Choose other activations or none, or the fewbits format."
        )
    for settings in _WEIGHTS[str(kind.scheme)][1], _INPUTS.get(kind.inputs or "", {}):
        if cols % (width := settings.get("group_size", 1)):
            raise ValueError(
                f"{name!r} has {cols} inputs, and compressed-tensors needs a multiple of {width} "
                f"for {kind}. Skip it, or use the fewbits format."
            )


def check_matrix(name: str, tensor: Tensor) -> None:
    if tensor.ndim != 2 or getattr(tensor, "_transposed", False) or not name.endswith(".weight"):
        raise ValueError(
            f"{name!r} is not stored as a linear layer's matrix, so compressed-tensors cannot "
            "hold it. Skip it, or use the fewbits format."
        )


def entries_of(name: str, weight: QuantizedTensor) -> dict[str, Tensor]:
    scheme, _, codes, scales, global_scale = weight.packed
    entries = {name: codes.view(_E4M3)} if scheme.element == E4M3 else {f"{name}_packed": codes}
    entries[f"{name}_scale"] = scales.view(1) if scheme.block == (None, None) else scales
    if global_scale is not None:
        if global_scale.numel() > 1:
            raise ValueError(
                f"{name!r} has several global scales, and compressed-tensors holds one for each "
                "layer. Start from the unquantized model, or use the fewbits format."
            )
        entries[f"{name}_scale"] = scales.view(_E4M3)
        entries[f"{name}_global_scale"] = global_scale.reshape(1).clone()
    if (input_scale := weight.input_scale) is not None:
        part = "input_global_scale" if weight.activations == "nvfp4" else "input_scale"
        entries[name.removesuffix("weight") + part] = input_scale.reshape(1).clone()
    return entries


def config_of(
    targets: Mapping[Kind, Collection[str]], heads: Collection[str], unquantized: Collection[str]
) -> dict[str, Any]:
    """Layers go by all of their names, in the checkpoint and in transformers."""
    groups, quantized = [], {name for names in targets.values() for name in names}
    for kind, names in targets.items():
        stored_as, weights = _WEIGHTS[str(kind.scheme)]
        weights = {"num_bits": kind.scheme.element.bits, "group_size": None, **weights}
        others = {*quantized, *unquantized} - {*names}
        listed = patterns_for(names, others) if len(targets) > 1 else ["Linear"]
        # vLLM's output layer is no Linear, and gets a prefix in a multimodal model.
        for head in sorted(set(names) & set(heads)):
            listed += [head, under_any_prefix(re.escape(head))]
        group = {"targets": list(dict.fromkeys(listed)), "format": stored_as}
        groups.append(group | {"weights": _FLOAT | weights | {"dynamic": False}})
        if kind.inputs:
            groups[-1]["input_activations"] = _FLOAT | _INPUTS[kind.inputs]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": COMPRESSED_TENSORS,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": patterns_for(unquantized, quantized) + towers_among(unquantized, quantized),
    }
