"""Quantization-aware training."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from fewbits.kernels import Activations

from .._slots import Slot, install_plain, refuse_shards, slots_of, tied_groups
from .._tensor.quantize import check_activations
from .._tensor.quantized import QuantizedTensor
from .._weights import fake
from .._weights.choices import Choice, SchemeOrMapping, choose_weights
from .frameworks import forget_quantization, support_frameworks


@contextmanager
def _as_if_unquantized(slots: list[Slot]) -> Iterator[None]:
    with ExitStack() as stack:
        for group in tied_groups(slot for slot in slots if slot.is_parameter):
            if isinstance(weight := group[0].tensor, QuantizedTensor):
                stand_in = nn.Parameter(torch.empty(weight.shape, device="meta"))
                for slot in group:
                    stack.callback(slot.put, weight)
                    slot.put(stand_in)
        yield


def _continuing(name: str, choice: Choice, weight: QuantizedTensor) -> Choice:
    """The choice for a weight that is quantized already."""
    if weight.scheme != choice.scheme or choice.activations not in (None, weight.activations):
        raise ValueError(
            f"fake_quantize_model: {name!r} is already {weight.scheme} with "
            f"activations={weight.activations!r}. Pass those to train on from its values, or "
            "start from the original."
        )
    return choice._replace(transposed=weight._transposed, activations=weight.activations)


@torch.inference_mode(False)
def fake_quantize_model(
    model: nn.Module,
    scheme: SchemeOrMapping,
    *,
    skip: str | Iterable[str] = (),
    activations: Activations | None = None,
) -> nn.Module:
    """Makes the model compute as after ``quantize_model``, and stay trainable. Returns the model.

    The parameters keep their names and full precision. Each forward pass rounds them and runs the
    packed kernels, and gradients pass straight through the rounding. ``quantize_model`` with the
    same scheme ends it, and gives bit for bit the model that was trained.

    A weight that is quantized already, as by calibration, becomes a new parameter of its rounded
    values, and keeps its scales. Call it before making an optimizer, DDP or ``fully_shard``. On
    any error nothing changes.
    """
    check_activations("fake_quantize_model", activations)
    if started := fake.fakes_of(model, "fake_quantize_model"):
        raise ValueError(
            f"fake_quantize_model: {next(iter(started)).name!r} is fake-quantized already. End "
            "that with quantize_model first."
        )
    slots = slots_of(model, "fake_quantize_model")
    refuse_shards(slots, "fake_quantize_model")
    with _as_if_unquantized(slots):
        plan = choose_weights(model, scheme, skip, "search", activations)
    if not plan.chosen:
        raise ValueError("fake_quantize_model: the model has no weight to quantize.")
    steps = []
    for group, choice in plan.chosen:
        if isinstance(weight := group[0].tensor, QuantizedTensor):
            values = weight.dequantize().contiguous()
            steps.append((group, _continuing(group[0].name, choice, weight), weight, values))
        else:
            steps.append((group, choice, None, None))  # type: ignore[arg-type]
    for group, choice, like, values in steps:
        if values is not None:
            install_plain(group, values)
        for slot in group:
            fake.start(model, slot, choice, like)
    for slot in slots:
        if "skip pattern" in plan.skipped.get(slot.name, ""):
            fake.leave_unquantized(slot)
    if not any(isinstance(slot.tensor, QuantizedTensor) for slot in slots):
        forget_quantization(model)  # or the Trainer would refuse a model that was loaded quantized
    support_frameworks(model)
    return model
