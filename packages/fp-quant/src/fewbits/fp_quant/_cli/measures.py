"""The size and speed of a language model."""

from __future__ import annotations

import time
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .._tensor.quantized import QuantizedTensor


def size_of(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def bits_of(model: nn.Module) -> float:
    """For each quantized weight, with its scales. Without any, for each parameter."""
    parameters = list(model.parameters())
    counted = [each for each in parameters if isinstance(each, QuantizedTensor)] or parameters
    return 8 * sum(each.nbytes for each in counted) / sum(each.numel() for each in counted)


def timed_generate(
    model: Any, prompt: Tensor, tokens: int, **options: Any
) -> tuple[Any, list[float]]:
    """A greedy answer of just this length, and when the prompt and each token were streamed."""
    times: list[float] = []
    clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=tokens,
        eos_token_id=2**31,  # which never comes; min_new_tokens would add work to each token
        pad_token_id=0,
        do_sample=False,
        num_beams=1,
        streamer=clock,
        return_dict_in_generate=True,
        **options,
    )
    return output, times


def seconds_per_token(model: Any, prompt: Tensor, tokens: int = 24) -> float:
    """Decoding alone: the clock starts at the first new token, after the prompt."""
    _, times = timed_generate(model, prompt, tokens)
    return (times[-1] - times[1]) / (len(times) - 2)
