"""Writes the entries and the config of compressed-tensors, for weights only."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fewbits.kernels import E4M3, Scheme

from ..._tensor.quantized import QuantizedTensor
from .foreign_reader import COMPRESSED_TENSORS

_E4M3 = torch.float8_e4m3fn
_FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "nvfp4": ("nvfp4-pack-quantized", {"strategy": "tensor_group", "scale_dtype": str(_E4M3)}),
    "mxfp4": ("mxfp4-pack-quantized", {"strategy": "group", "scale_dtype": str(torch.uint8)}),
    "fp8": ("float-quantized", {"strategy": "channel"}),
    "fp8-tensor": ("float-quantized", {"strategy": "tensor"}),
    "fp8-block": ("float-quantized", {"strategy": "block", "block_structure": [128, 128]}),
}
# vLLM multiplies by each of these groups as one matrix, which has one global scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("w1", "w3"),
)


def fused_with(name: str) -> list[str]:
    """The weights, this one included, that vLLM fuses into one matrix if they exist."""
    parent, dot, layer = name.removesuffix(".weight").rpartition(".")
    group = next((group for group in _FUSED if layer in group), None)
    return [f"{parent}{dot}{other}.weight" for other in group] if group else [name]


def check_storable(name: str, scheme: Scheme, cols: int) -> None:
    if str(scheme) not in _FORMATS:
        raise ValueError(
            f"{name!r} is {scheme}, but compressed-tensors is written only for "
            f"{', '.join(_FORMATS)}. Choose one of those, or the fewbits format."
        )
    width = scheme.block[1]
    if scheme.element.bits == 4 and width and cols % width:
        raise ValueError(
            f"{name!r} has {cols} inputs, and compressed-tensors needs a multiple of {width} for "
            f"{scheme}. Skip it, or use the fewbits format."
        )


class Encoder:
    """Gives each tensor's entries, and in the end the config that describes them all."""

    def __init__(self) -> None:
        self._targets: dict[Scheme, set[str]] = {}
        self._global_scales: dict[str, float] = {}

    def entries(self, name: str, tensor: Tensor, module: str) -> dict[str, Tensor]:
        """``module`` is what transformers calls the layer, which its stored name may not be."""
        if not isinstance(tensor, QuantizedTensor):
            return {name: tensor}
        if tensor.ndim != 2 or tensor._transposed or not name.endswith(".weight"):
            raise ValueError(
                f"{name!r} is not stored as a linear layer's matrix, so compressed-tensors cannot "
                "hold it. Skip it, or use the fewbits format."
            )
        scheme, cols, codes, scales, global_scale = tensor.packed
        check_storable(name, scheme, cols)
        self._targets.setdefault(scheme, set()).update({module, name.removesuffix(".weight")})
        if scheme.element == E4M3:
            scales = scales.view(1) if scheme.block == (None, None) else scales
            return {name: codes.view(_E4M3), f"{name}_scale": scales}
        entries = {f"{name}_packed": codes, f"{name}_scale": scales}
        if global_scale is not None:
            self._global_scales[name] = float(global_scale)
            entries[f"{name}_scale"] = scales.view(_E4M3)
            entries[f"{name}_global_scale"] = global_scale.view(1)
        return entries

    def unshared_global_scales(self) -> list[str]:
        scales = self._global_scales
        return [n for n in scales if len({scales[o] for o in fused_with(n) if o in scales}) > 1]

    def config(self, unquantized_layers: set[str]) -> dict[str, Any]:
        groups = []
        for scheme, targets in self._targets.items():
            stored_as, weights = _FORMATS[str(scheme)]
            bits = scheme.element.bits
            weights = {"type": "float", "num_bits": bits, "symmetric": True, **weights}
            weights |= {"dynamic": False, "group_size": scheme.block[1] if bits == 4 else None}
            names = sorted(targets) if len(self._targets) > 1 else ["Linear"]
            groups.append({"targets": names, "weights": weights, "format": stored_as})
        formats = {group["format"] for group in groups}
        return {
            "quant_method": COMPRESSED_TENSORS,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": sorted(unquantized_layers),
        }
