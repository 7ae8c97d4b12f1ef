"""Quantizes and restores whole models, in place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import nn
from tqdm.auto import tqdm

from fewbits.kernels import Scheme

from .._calibration.gptq import calibrate
from .._calibration.inputs import Input, checked_inputs
from .._distributed.fsdp import unpack_shards
from .._frameworks.saving import forget_quantization, support_frameworks
from .._slots import Slot, install_plain, install_quantized, slots_of, tied_groups, warn_of_fsdp
from .._tensor.quantize import (
    ScaleRule,
    as_scheme,
    check_scale_rule,
    quantize_weight,
    relative_error,
)
from .._tensor.quantized import QuantizedTensor
from .._weights.selection import Selection, stores_inputs_first, warn_of_other_claims
from .report import LayerReport, Report

SchemeOrMapping = str | Scheme | Mapping[str, str | Scheme | None]


def _rounded(slot: Slot, scheme: Scheme, scales: ScaleRule) -> QuantizedTensor:
    subject = f"quantize_model: {slot.name!r}"
    if slot.tensor.is_meta:
        raise ValueError(
            f"{subject} is on the meta device and has no values. Load the weights first, fill the "
            "model from a quantized file with load(), or give materialize_module "
            "transform=quantize_transform(model, scheme)."
        )
    advice = f" Repair the checkpoint or pass skip=[{slot.name!r}]."
    return quantize_weight(slot.tensor, scheme, scales, stores_inputs_first(slot), subject, advice)


def _report_on(slot: Slot, quantized: QuantizedTensor) -> LayerReport:
    weight = slot.tensor
    sizes, error = (weight.nbytes, quantized.packed_nbytes), relative_error(weight, quantized)
    return LayerReport(slot.name, tuple(weight.shape), quantized.scheme, *sizes, error)


def choose_weights(
    model: nn.Module, scheme: SchemeOrMapping, skip: str | Iterable[str]
) -> tuple[list[tuple[list[Slot], Scheme]], dict[str, str]]:
    """The tied slots to quantize with their schemes, and why each other matrix is left alone."""
    mapping, single = (scheme, None) if isinstance(scheme, Mapping) else (None, as_scheme(scheme))
    if not (mapping or single):
        raise ValueError("quantize_model: the mapping from patterns to schemes is empty.")
    slots = [slot for slot in slots_of(model, "quantize_model") if slot.is_parameter]
    selection = Selection(model, slots, skip, mapping)
    chosen, skipped = [], {}
    for group in tied_groups(slots):
        name, tensor = group[0].name, group[0].tensor
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"quantize_model: {name!r} is lazy. Run the model once first.")
        reason = selection.reason_to_leave(group)
        if reason is None and (its_scheme := single or selection.mapped_scheme(group)):
            chosen.append((group, its_scheme))
        elif reason and tensor.ndim >= 2:
            skipped[name] = reason
            skipped |= {slot.name: f"tied to {name}: {reason}" for slot in group[1:]}
    warn_of_fsdp(slots, "quantize_model")
    warn_of_other_claims([slot for group, _ in chosen for slot in group])
    return chosen, skipped


@torch.inference_mode(False)
def quantize_model(
    model: nn.Module,
    scheme: SchemeOrMapping,
    *,
    skip: str | Iterable[str] = (),
    scales: ScaleRule = "search",
    calibration: Iterable[Input] | None = None,
    progress: bool = True,
) -> Report:
    """Replaces the weights of linear layers by frozen QuantizedTensors. On any error, none is.

    It takes ``nn.Linear``, ``nn.MultiheadAttention``, transformers' ``Conv1D`` and 3-D expert
    weights, and keeps ties. A pattern is a name or glob for any run of whole parts of a parameter's
    dotted name, such as ``"down_proj"`` or ``"layers.0"``; one that matches nothing raises
    ValueError. ``skip`` takes patterns. ``scheme`` may map patterns to schemes or None, and the
    first match decides. Embeddings, the output head and anything tied to them are taken only by a
    pattern that matches no other linear weight: ``{"lm_head": "mxfp8", "*": "nvfp4"}``.

    ``calibration`` holds model inputs, each a tensor or a dict of keyword arguments. GPTQ then
    rounds each weight so that its outputs on them change least, and stores the same format.
    """
    check_scale_rule("quantize_model", scales)
    chosen, skipped = choose_weights(model, scheme, skip)
    inputs = None if calibration is None else checked_inputs(calibration)
    label = "Quantizing" if isinstance(scheme, Mapping) else f"Quantizing to {as_scheme(scheme)}"
    with tqdm(chosen, desc=label, unit="layer", disable=not progress) as bar:
        rounded = [(group, _rounded(group[0], its_scheme, scales)) for group, its_scheme in bar]
    uncalibrated: dict[str, str] = {}
    if inputs is not None:
        uncalibrated = calibrate(model, rounded, inputs, scales == "search", progress)
    layers = tuple(_report_on(group[0], weight) for group, weight in rounded)
    for group, weight in rounded:
        install_quantized(group, weight)
    support_frameworks(model)
    return Report(layers, skipped, uncalibrated)


@torch.inference_mode(False)
def dequantize_model(model: nn.Module) -> nn.Module:
    """Gives every quantized weight a plain one with its rounded values, and returns the model.

    Ties are kept, and a weight is trainable again unless it was frozen before it was quantized.
    FSDP2's shards stay frozen, and every rank must call it for them.
    """
    slots = slots_of(model, "dequantize_model")
    unpack_shards(model)
    groups = tied_groups(slots)
    quantized = [group for group in groups if isinstance(group[0].tensor, QuantizedTensor)]
    weights = [group[0].tensor.dequantize().contiguous() for group in quantized]
    for group, weight in zip(quantized, weights, strict=True):
        install_plain(group, weight)
    forget_quantization(model)
    return model
