"""Estimates how far an error in each weight would move a model's outputs.

To second order, independent errors E add ½·Σ F·E² to the KL divergence. F is the diagonal of the
Fisher information: the squared gradient for labels drawn from the model's own predictions. One
backward pass for each input thus serves every layer and scheme.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._calibration.coupling import relative_probe
from .._calibration.inputs import Input, evaluating
from .outputs import Outputs, outputs_of


class Sensitivity:
    """A weight's F, kept as its sums over rows and over columns, as Adafactor keeps its moments."""

    def __init__(self, weight: Tensor) -> None:
        *experts, rows, columns = weight.shape
        self._rows = weight.new_zeros(*experts, 1, rows, dtype=torch.float32)
        self._columns = weight.new_zeros(*experts, columns, 1, dtype=torch.float32)

    def take_gradient(self, weight: Tensor) -> None:
        assert weight.grad is not None
        squares, weight.grad = weight.grad.to_dense().float().square_(), None
        self._rows += squares.sum(-1)[..., None, :]
        self._columns += squares.sum(-2)[..., None]

    def divide(self, count: int) -> None:
        self._rows /= count

    def loss(self, error: Tensor) -> float:
        totals = self._columns.sum(-2, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
        return float((self._rows @ error.square() @ (self._columns / totals)).sum()) / 2


def _probe(outputs: Outputs, generator: torch.Generator) -> Tensor:
    """A random function of the outputs, whose squared gradient is F on average."""
    values = outputs.values[outputs.counted].float()
    if outputs.are_logits:
        sums = values.detach().softmax(-1).cumsum_(-1)
        draws = torch.rand(len(values), 1, generator=generator).to(sums) * sums[:, -1:]
        labels = torch.searchsorted(sums, draws)[:, 0].clamp_(max=sums.shape[1] - 1)
        return F.cross_entropy(values, labels, reduction="sum")
    # Without logits, the loss is half the squared error of each output relative to its norm.
    return relative_probe(values, generator)


def sensitivities(
    model: nn.Module, names: Iterable[str], inputs: Iterable[Input]
) -> dict[str, Sensitivity]:
    """For each position of the inputs. The model, its gradients included, is left as it was."""
    aliases = {name: weight.detach() for name, weight in model.named_parameters()}
    found = {name: Sensitivity(aliases[name]) for name in names}
    for name, sensitivity in found.items():
        aliases[name].requires_grad_().register_post_accumulate_grad_hook(sensitivity.take_gradient)
    generator, count = torch.Generator().manual_seed(0), 0
    with evaluating(model), torch.enable_grad():
        for index, batch in enumerate(inputs):
            subject = f"choose_schemes: the model, on calibration input {index},"
            outputs = outputs_of(model, batch, subject, aliases)
            if not outputs.values.requires_grad:
                raise ValueError(f"{subject} gives an output that has no gradient for its weights.")
            _probe(outputs, generator).backward()
            count += int(outputs.counted.sum())
    if not count:
        raise ValueError("choose_schemes: the calibration inputs hold no position to score.")
    for sensitivity in found.values():
        sensitivity.divide(count)
    return found
