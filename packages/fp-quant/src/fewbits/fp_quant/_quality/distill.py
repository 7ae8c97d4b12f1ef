"""Trains a fake-quantized model towards its original's predictions.

Each weight starts on its rounded value, and the learning rate is such that the noise of all the
steps together seldom carries one to the next code. So a code changes only if its gradient keeps its
sign.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._calibration.inputs import Input
from .._internals import has_bf16_matmuls
from .._slots import slots_of
from .._weights import fake
from .evaluate import evaluate
from .outputs import outputs_of

# Each is divided by the root of the number of steps. A weight's is relative to its row's rounding
# error, and that of a norm's or a bias's element to its own size.
WEIGHT_RATE, VECTOR_RATE = 0.25, 0.01
_WARM_UP = 0.05
_ROWS = 2


class Distilled(NamedTuple):
    """The best weights, norms and biases by name, and the held-out KL divergence."""

    tensors: dict[str, Tensor]
    kl_before: float
    kl_after: float


class _Stepper:
    """Adam for one parameter, with a learning rate for each row or element."""

    def __init__(self, parameter: Tensor, rates: Tensor) -> None:
        self._parameter, self._rates = parameter, rates
        # The gradients of a small divergence are far below the usual epsilon.
        self._adam = torch.optim.Adam([parameter], 1, (0.9, 0.99), eps=1e-12, fused=True)

    @torch.no_grad()
    def step(self, factor: float) -> None:
        before = self._parameter.clone()
        self._adam.step()
        torch.lerp(before, self._parameter, self._rates * factor, out=self._parameter)


@torch.no_grad()
def _steppers(original: nn.Module, model: nn.Module) -> Iterator[_Stepper]:
    """It also freezes the matrices that are not quantized."""
    choices = {slot.name: each.choice for slot, each in fake.fakes_of(model, "distill").items()}
    for name, parameter in model.named_parameters():
        choice = choices.get(name)
        parameter.requires_grad_(choice is not None or parameter.ndim < 2)
        if choice is not None:
            squares = (parameter - original.get_parameter(name)).square_()
            errors = squares.mean(-2 if choice.transposed else -1, keepdim=True).sqrt_()
            yield _Stepper(parameter, WEIGHT_RATE * errors)
        elif parameter.requires_grad:
            yield _Stepper(parameter, VECTOR_RATE * parameter.abs())


def _backward(original: nn.Module, model: nn.Module, batch: Input) -> None:
    """The gradient of the KL divergence for the logits is the difference of the probabilities."""
    device = next(model.parameters()).device
    with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16_matmuls(device)):
        with torch.no_grad():
            target = outputs_of(original, batch, "distill: the original")
        with fake.unpacked(model):
            found = outputs_of(model, batch, "distill: the model").values
    # It is made in the original's logits, a few rows at a time, which then stay in the cache.
    gradient = target.values.flatten(0, 1)
    for ours, theirs in zip(
        found.detach().flatten(0, 1).split(_ROWS), gradient.split(_ROWS), strict=True
    ):
        theirs.copy_(ours.float().softmax(-1).sub_(theirs.float().softmax(-1)))
    gradient[(~target.counted).flatten().nonzero()[:, 0]] = 0
    found.backward(gradient.view_as(found))


@torch.no_grad()
def _snapshot(model: nn.Module, dtypes: Mapping[str, torch.dtype]) -> dict[str, Tensor]:
    """It rounds the norms and biases as they will be stored, so that the check sees the result."""
    tensors: dict[str, Tensor] = {}
    for slot in slots_of(model, "distill"):
        if (each := fake.fake_of(slot)) and each.choice:
            tensors[slot.name] = fake.rounded(slot.module, slot.attribute, slot.tensor)
        elif slot.tensor.requires_grad:
            tensors[slot.name] = slot.tensor.to(dtypes.get(slot.name), copy=True)
            slot.tensor.copy_(tensors[slot.name])
    return tensors


def distill(
    original: nn.Module,
    model: nn.Module,
    batches: Sequence[Input],
    held_out: Sequence[Input],
    dtypes: Mapping[str, torch.dtype],
    progress: bool,
) -> Distilled:
    """One step for each batch. The result is never worse on ``held_out`` than the start.

    Both models are fp32 and in eval mode, and ``dtypes`` says how the parameters will be stored.
    """
    steps, steppers = len(batches), list(_steppers(original, model))

    def check() -> tuple[float, dict[str, Tensor]]:
        tensors, kl = _snapshot(model, dtypes), evaluate(original, model, held_out).kl
        return math.nan if kl is None else kl, tensors

    before, calibrated = check()
    if not math.isfinite(before):
        raise ValueError("distill: the KL divergence is not finite, or the model has no logits.")
    for step, batch in enumerate(tqdm(batches, "Distilling", unit="step", disable=not progress)):
        _backward(original, model, batch)
        sums = [each.grad.sum() for each in model.parameters() if each.grad is not None]
        if torch.stack(sums).isfinite().all():
            schedule = min((step + 1) / (_WARM_UP * steps), 1 - step / steps)
            for stepper in steppers:
                stepper.step(schedule / math.sqrt(steps))
        model.zero_grad()
    after, trained = check()
    return (
        Distilled(trained, before, after)
        if after < before
        else Distilled(calibrated, before, before)
    )
