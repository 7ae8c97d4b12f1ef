"""Chooses the weights of a model that has no values yet, and quantizes them as they arrive."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from fewbits.kernels import Scheme

from .._model.quantize import choose_weights
from .._tensor.quantize import ScaleRule, quantize_weight
from .._tensor.quantized import QuantizedTensor
from .._weights.selection import stores_inputs_first
from ._config import FewbitsConfig


class Choice(NamedTuple):
    scheme: Scheme
    scales: ScaleRule
    transposed: bool

    def quantize(self, name: str, weight: Tensor, amax: float | None = None) -> QuantizedTensor:
        subject, advice = f"The weight {name!r}", " Repair the checkpoint, or skip that weight."
        return quantize_weight(weight, *self, subject, advice, amax)


def plan(model: Any, config: FewbitsConfig) -> dict[str, Choice]:
    """What ``quantize_model`` would do, under every name of each weight."""
    # from_pretrained ties weights only after it has loaded them.
    for target, source in model.all_tied_weights_keys.items():
        parent, _, attribute = target.rpartition(".")
        setattr(model.get_submodule(parent), attribute, model.get_parameter_or_buffer(source))
    choices = {
        slot.name: Choice(scheme, config.scales, stores_inputs_first(group[0]))
        for group, scheme in choose_weights(model, config.scheme, config.skip)[0]
        for slot in group
    }
    if not choices:
        raise ValueError(f"This {type(model).__name__} has no weight left to quantize.")
    return choices
