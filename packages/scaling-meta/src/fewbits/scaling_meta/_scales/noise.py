"""The keys of stochastic rounding. Their derivation is a stored format: resuming depends on it."""

from __future__ import annotations

import collections
import hashlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fewbits.kernels import Key
from fewbits.kernels._shared.protocol import local_part

from .. import _internals

STEP_NAME = "scaling_step"


def require_seed(operation: str, seed: object) -> None:
    if type(seed) is not int:
        raise TypeError(f"{operation}: seed must be an int, not {seed!r}.")


def first_step(device: torch.device | str = "cpu") -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), dtype=torch.int64, device=device)


def step_in(buffers: dict[str, Any]) -> Tensor:
    step: Tensor = buffers[STEP_NAME]
    if type(step) is not Tensor:  # tensor parallelism wraps every buffer in a DTensor
        buffers[STEP_NAME] = step = local_part(step)
    return step


class NoiseClock:
    """Counts backward passes in a buffer of each layer that was converted with it.

    All the counts advance together, even those of layers that a pass did not use, so that ranks
    agree and the checkpoint of one serves them all.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.buffers: dict[int, dict[str, Any]] = {}  # of each layer, by its place in the model
        self._draws: collections.Counter[tuple[int, int]] = collections.Counter()

    def next_key(self, place: int, stream: int, device: torch.device) -> Key:
        """A layer that is called several times in one pass gets a new key each time."""
        step = step_in(self.buffers[place])
        name = f"{self._seed} {place} {stream} {self._draws[place, stream]}"
        self._draws[place, stream] += 1
        word = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=4).digest(), "little")
        # Reading the step here would synchronize a GPU.
        words = F.pad(step.view(1), (0, 1), value=word)
        return Key(words if words.is_cpu else words.to(device))

    def update(self) -> None:
        if steps := [step_in(buffers) for buffers in self.buffers.values()]:
            _internals.foreach_add_(steps, 1)
        self._draws.clear()
