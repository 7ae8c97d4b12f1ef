"""What --calibrate adds to fewbits-quant convert."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from .._calibration.gptq import LOOKED_UP, calibrate
from .._calibration.inputs import Input
from .._slots import slots_of, tied_groups
from .._tensor.quantized import QuantizedTensor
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
    groups = [group for group in tied_groups(slots_of(model, "convert")) if group[0].name in names]
    weights = [(group, rounded(group[0].name, group[0].tensor)) for group in groups]
    reasons = calibrate(model, weights, inputs, True, not options.quiet)
    if left := [(name, reason) for name, reason in reasons.items() if reason != LOOKED_UP]:
        name, reason = left[0]
        warnings.warn(
            f"{len(left)} weights are not wholly calibrated, such as {name!r}: {reason}.",
            stacklevel=1,
        )
    return {slot.name: weight for group, weight in weights for slot in group}, windows.numel()
