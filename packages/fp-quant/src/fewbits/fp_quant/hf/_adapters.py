"""merge_adapters."""

from __future__ import annotations

from typing import Any

from .._slots import install_plain, slots_of, tied_groups
from .._tensor import QuantizedTensor


def merge_adapters(model: Any) -> Any:
    """PEFT's ``merge_and_unload`` for a quantized base. Returns the base, changed in place.

    The adapted weights become plain ones, since rounding them to the old grid would erase most of
    a small update; the others stay packed. An update that is not finite raises ValueError.
    """
    if not hasattr(model, "merge_and_unload"):
        raise TypeError(f"merge_adapters takes a PEFT model, not a {type(model).__name__}.")
    for name, parameter in model.named_parameters():
        if not (isinstance(parameter, QuantizedTensor) or parameter.isfinite().all()):
            raise ValueError(f"merge_adapters: {name!r} holds NaN or infinite values.")
    for group in tied_groups(slots_of(model, "merge_adapters")):
        weight = group[0].tensor
        if isinstance(weight, QuantizedTensor) and any(".base_layer." in s.name for s in group):
            install_plain(group, weight.dequantize().contiguous())
            group[0].tensor.requires_grad_(False)  # as PEFT leaves the rest of the base
    return model.merge_and_unload()
