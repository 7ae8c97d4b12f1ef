"""The size, speed and quality of a language model."""

from __future__ import annotations

import time
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def size_of(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def seconds_per_token(model: Any, prompt: Tensor, tokens: int = 24) -> float:
    """Decoding alone: the clock starts at the first new token, after the prompt."""
    times: list[float] = []
    clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        do_sample=False,
        num_beams=1,
        streamer=clock,
    )
    return (times[-1] - times[1]) / (len(times) - 2)


class Quality(NamedTuple):
    perplexity: float
    # KL(first model || this one), in nats for each token.
    kl_divergence: float


@torch.no_grad()
def qualities(models: list[Any], windows: Iterable[Tensor]) -> list[Quality]:
    """Window by window, so that only two sets of logits exist at a time."""
    sums, count = torch.zeros(len(models), 2, dtype=torch.float64), 0
    for window in windows:
        count += len(window) - 1
        for index, model in enumerate(models):
            logits = model(window[None], use_cache=False).logits[0, :-1]
            predicted = logits.float().log_softmax(-1)
            sums[index, 0] += F.nll_loss(predicted, window[1:], reduction="sum").item()
            if index == 0:
                reference = predicted
                continue
            terms = F.kl_div(predicted, reference, reduction="none", log_target=True)
            # Models that mask tokens give -inf, and 0 * inf would be NaN.
            sums[index, 1] += terms.masked_fill_(reference.isneginf(), 0).sum().item()
    return [Quality(float(loss.exp()), float(divergence)) for loss, divergence in sums / count]
