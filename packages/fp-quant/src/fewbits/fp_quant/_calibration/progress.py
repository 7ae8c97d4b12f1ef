"""The weights that calibration has finished, and what it learned about them."""

from __future__ import annotations

import re
from functools import cached_property
from typing import NamedTuple

import torch

from fewbits.kernels import E2M1, E4M3

from .._tensor.quantized import QuantizedTensor


class Note(NamedTuple):
    # Why the weight, or some of its experts, stayed rounded to nearest. Empty if none did.
    reason: str
    # The largest magnitude of its inputs.
    amax: float


def _family(name: str) -> str:
    return re.sub(r"\d+", "", name)


class Progress:
    """Holds the weights in memory. Calibration continues after those that it already has."""

    def __init__(self) -> None:
        self.notes: dict[str, Note] = {}
        # False once the blocks have proved to be no chain.
        self.is_chain = True
        self._weights: dict[str, QuantizedTensor] = {}

    def add(self, weights: dict[str, QuantizedTensor], notes: dict[str, Note]) -> None:
        self._weights |= weights
        self.notes |= notes

    def weight(self, name: str) -> QuantizedTensor:
        return self._weights[name]

    @property
    def reasons(self) -> dict[str, str]:
        return {name: note.reason for name, note in self.notes.items() if note.reason}

    @cached_property
    def _family_maxima(self) -> dict[str, float]:
        maxima: dict[str, float] = {}
        for name, note in self.notes.items():
            maxima[_family(name)] = max(maxima.get(_family(name), 0.0), note.amax)
        return maxima

    def finished(self, name: str) -> QuantizedTensor:
        """For when all are done. nvfp4 activations get a scale that just holds the largest input.

        A stack has one for all its experts, as in vLLM. A layer that saw nothing, such as a rare
        expert, takes the largest input of its namesakes.
        """
        weight = self.weight(name)
        amax = self.notes[name].amax or self._family_maxima[_family(name)]
        if weight.activations == "nvfp4" and amax:
            scale = E2M1.max * E4M3.max / torch.tensor(amax, dtype=torch.float32)
            weight._set_input_scale(scale.nan_to_num().to(weight.device))
        return weight
