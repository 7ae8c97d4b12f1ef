"""Replaces a model's quantized weights by unquantized ones."""

from __future__ import annotations

import torch
from torch import nn

from .._distributed.fsdp import unpack_shards
from .._slots import install_plain, slots_of, tied_groups
from .._tensor.quantized import QuantizedTensor
from .smoothing import fold_scales


@torch.inference_mode(False)
def dequantize_weights(model: nn.Module) -> None:
    slots = slots_of(model, "dequantize_model")
    unpack_shards(model)
    groups = tied_groups(slots)
    quantized = [group for group in groups if isinstance(group[0].tensor, QuantizedTensor)]
    # All of them first, so that running out of memory leaves the weights as they were.
    weights = [group[0].tensor.dequantize().contiguous() for group in quantized]
    for group, weight in zip(quantized, weights, strict=True):
        install_plain(group, weight)
    fold_scales(model)
