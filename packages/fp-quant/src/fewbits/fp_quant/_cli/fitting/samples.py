"""The original model, and the windows of text that convert runs it on."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._calibration.blocks import nan_placeholder
from ..._calibration.inputs import Input
from ..._calibration.loader import Loader, loadable
from ...hf._loading import Source
from ..data.windows import OWN_TEXT, context_of, inputs_for, is_causal, windows_of, written_windows

WINDOWS_PER_STEP, _HELD_OUT = 2, 4
# Writing a window takes as long as training on it, so a long run repeats them.
_MOST_WRITTEN = 128
_ADVICE = "Calibrate it in Python, with quantize_model(..., calibration=inputs)."


class Samples:
    """Each is made when it is first needed, and only once."""

    def __init__(self, source: Source, options: argparse.Namespace) -> None:
        self.source, self._options = source, options

    @property
    def _dtype(self) -> torch.dtype | None:
        # Many CPUs multiply 16-bit matrices several times slower than fp32 ones.
        is_wide = self._options.device.type == "cpu" or self._options.distill
        return torch.float32 if is_wide else None

    @cached_property
    def model(self) -> Any:
        model = self.source.load(self._dtype).to(self._options.device)
        model.config.use_cache = False
        return model

    def model_by_blocks(self) -> tuple[Any, Loader]:
        """Without the matrices of its blocks, unless another option needs the whole model."""
        source, loader = self.source, Loader()
        if "model" in vars(self) or self._options.distill:
            return self.model, loader
        incoming, names = source.incoming(), loadable(source.skeleton)
        steps: dict[str, str] = {}

        def tensors() -> Iterator[tuple[str, Tensor]]:
            for step in incoming.steps:
                for name, tensor in incoming.read(step).items():
                    is_plain = type(tensor) is Tensor and tensor.is_floating_point()
                    if name in names and is_plain:
                        dtype = self._dtype or source.as_loaded(name, tensor).dtype
                        tensor = nan_placeholder(
                            tensor.new_empty((), dtype=dtype).expand_as(tensor)
                        )
                        steps[name] = step
                    yield name, tensor

        model = source.load(self._dtype, tensors())
        loader.take(
            model, steps, lambda name: incoming.read(steps[name])[name], self._options.device
        )
        model.config.use_cache = False
        return model, loader

    def _all_windows(self, count: int) -> Tensor:
        source, options = self.source, self._options
        inputs_for(source.skeleton, [], _ADVICE)
        if options.calibrate is OWN_TEXT:
            if not is_causal(source.skeleton):
                kind = type(source.skeleton).__name__
                raise ValueError(f"A {kind} cannot write its own text. Pass --calibrate FILE.")
            tokenizer, count = source.tokenizer(), min(count, max(options.windows, _MOST_WRITTEN))
            return written_windows(self.model, tokenizer, count, options.quiet)
        found = windows_of(options.calibrate, source.tokenizer(), count, context_of(source.config))
        if len(found) < count:
            warnings.warn(
                f"The text fills only {len(found)} of the {count} windows. More would help.",
                stacklevel=1,
            )
        return found

    @cached_property
    def _windows(self) -> tuple[Tensor, Tensor]:
        """Those to learn from, and those that only check a distillation."""
        count, steps = self._options.windows, self._options.distill
        if not steps:
            return (windows := self._all_windows(count)), windows[:0]
        windows = self._all_windows(count + WINDOWS_PER_STEP * steps + _HELD_OUT)
        if len(windows) < 2:
            raise ValueError("--distill needs at least two windows of text, to hold one out.")
        held_out = min(_HELD_OUT, len(windows) // 2)
        return windows[:-held_out], windows[-held_out:]

    @property
    def tokens(self) -> int:
        return self._windows[0][: self._options.windows].numel()

    def _inputs(self, batches: tuple[Tensor, ...]) -> list[Input]:
        return list(inputs_for(self.source.skeleton, batches, _ADVICE))

    def calibration(self) -> list[Input]:
        return self._inputs(self._windows[0][: self._options.windows].split(1))

    def held_out(self) -> list[Input]:
        return self._inputs(self._windows[1].split(1))

    def training(self) -> list[Input]:
        """A batch for each step, shuffled anew for each epoch.

        Calibration has fitted the first windows already, so only a short text reuses them.
        """
        count = WINDOWS_PER_STEP * self._options.distill
        windows = self._windows[0][-count:]
        generator, epochs = torch.Generator().manual_seed(0), range(0, count, len(windows))
        order = torch.cat([torch.randperm(len(windows), generator=generator) for _ in epochs])
        return self._inputs(windows[order[:count]].split(WINDOWS_PER_STEP))
