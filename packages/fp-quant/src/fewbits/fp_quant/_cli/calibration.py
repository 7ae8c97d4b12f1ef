"""What --calibrate adds to fewbits-quant convert."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from .._calibration.gptq import Target, calibrate
from .._calibration.inputs import Input
from .._slots import slots_of, tied_groups
from .._tensor import QuantizedTensor
from ..hf._loading import load_source
from ..hf._source import Source
from .text import context_of, windows_of


def _windows(source: Source, text: str, count: int) -> Tensor:
    if source.skeleton.main_input_name != "input_ids":
        raise ValueError(
            f"A {type(source.skeleton).__name__} does not read text. Calibrate it in Python, with "
            "quantize_model(..., calibration=inputs)."
        )
    windows = windows_of(text, source.tokenizer(), count, context_of(source.config))
    if len(windows) < count:
        warnings.warn(
            f"The text fills only {len(windows)} of the {count} windows. More would help.",
            stacklevel=1,
        )
    return windows


def calibrated_weights(
    source: Source,
    names: Collection[str],
    rounded: Callable[[str, Tensor], QuantizedTensor],
    options: argparse.Namespace,
) -> tuple[dict[str, QuantizedTensor], int]:
    """The named weights after GPTQ, which keeps their global scales, and the number of tokens."""
    windows = _windows(source, options.calibrate, options.windows)
    keywords = ["input_ids", "decoder_input_ids"][: 1 + source.config.is_encoder_decoder]
    inputs: list[Input] = [dict.fromkeys(keywords, window[None]) for window in windows]
    # Many CPUs multiply 16-bit matrices several times slower than fp32 ones.
    model = load_source(source, torch.float32 if options.device.type == "cpu" else None)
    model.to(options.device).config.use_cache = False
    weights: dict[str, QuantizedTensor] = {}
    targets = {}
    for group in tied_groups(slots_of(model, "convert")):
        name, weight = group[0].name, group[0].tensor.detach()
        if name in names:
            result = rounded(name, weight)
            weights |= {slot.name: result for slot in group}
            if not all(isinstance(slot.module, nn.Embedding) for slot in group):
                targets[name] = Target(weight.mT if result._transposed else weight, result.packed)
    if left := calibrate(model, targets, inputs, True, not options.quiet):
        name, reason = next(iter(left.items()))
        warnings.warn(
            f"{len(left)} weights are not wholly calibrated, such as {name!r}: {reason}.",
            stacklevel=1,
        )
    return weights, windows.numel()
