"""Quantizes and restores whole models, at once or as something else makes their weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fewbits.kernels import Activations

from .._calibration.gptq import calibrate
from .._calibration.inputs import Calibration, checked_inputs
from .._slots import (
    Slot,
    install_quantized,
    refuse_shards,
    remember_if_frozen,
    slots_of,
    warn_of_fsdp,
)
from .._tensor.quantize import (
    ScaleRule,
    as_scheme,
    check_activations,
    check_scale_rule,
    relative_error,
)
from .._tensor.quantized import QuantizedTensor
from .._weights import fake
from .._weights.choices import Choice, SchemeOrMapping, choose_weights, with_shared_scales
from .._weights.dequantize import dequantize_weights
from .frameworks import forget_quantization, support_frameworks
from .report import LayerReport, Report


def _rounded(model: nn.Module, slot: Slot, choice: Choice) -> QuantizedTensor:
    if slot.tensor.is_meta:
        raise ValueError(
            f"quantize_model: {slot.name!r} is on the meta device and has no values. Load the "
            "weights first, fill the model from a quantized file with load(), or give "
            "materialize_module transform=quantize_transform(model, scheme)."
        )
    if fake.fake_of(slot):
        return fake.rounded(slot.module, slot.attribute, slot.tensor)
    choice = choice.given(map(model.get_parameter, choice.shares_with))
    return choice.quantize("quantize_model", slot.name, slot.tensor)


def _report_on(slot: Slot, quantized: QuantizedTensor) -> LayerReport:
    weight = slot.tensor
    sizes, error = (weight.nbytes, quantized.packed_nbytes), relative_error(weight, quantized)
    return LayerReport(slot.name, tuple(weight.shape), quantized.scheme, *sizes, error)


@torch.inference_mode(False)
def quantize_model(
    model: nn.Module,
    scheme: SchemeOrMapping,
    *,
    skip: str | Iterable[str] = (),
    scales: ScaleRule = "search",
    calibration: Calibration | None = None,
    progress: bool = True,
    share_scales: bool = False,
    activations: Activations | None = None,
) -> Report:
    """Replaces the weights of linear layers by frozen QuantizedTensors. On any error, none is.

    It takes ``nn.Linear``, ``nn.MultiheadAttention``, transformers' ``Conv1D`` and 3-D expert
    weights, and keeps ties. A pattern is a name or glob for any run of whole parts of a parameter's
    dotted name, such as ``"down_proj"`` or ``"layers.0"``; one that matches nothing raises
    ValueError. ``skip`` takes patterns. ``scheme`` may map patterns to schemes or None, and the
    first match decides. Embeddings, the output layer and anything tied to them are taken only by a
    pattern that matches no other linear weight: ``{"lm_head": "mxfp8", "*": "nvfp4"}``.

    ``calibration`` holds model inputs, each a tensor or a dict of keyword arguments, or is a
    function that runs the model. GPTQ then rounds each weight so that its outputs on them change
    least, and stores the same format.

    ``share_scales`` gives one global scale to the layers that vLLM joins, such as q, k and v, as a
    model needs before it is saved as compressed-tensors. It warns if their schemes differ.
    ``activations``, such as "int8", is the format that these weights' inputs are rounded to.
    """
    check_scale_rule("quantize_model", scales)
    check_activations("quantize_model", activations)
    if (fakes := fake.fakes_of(model, "quantize_model")) and calibration is not None:
        raise ValueError("quantize_model: calibrate before fake_quantize_model, not after it.")
    plan = choose_weights(model, scheme, skip, scales, activations)
    plan = with_shared_scales(model, plan) if share_scales else plan
    chosen, skipped, _ = fake.as_trained(plan, fakes)
    inputs = None if calibration is None else checked_inputs(calibration)
    label = "Quantizing" if isinstance(scheme, Mapping) else f"Quantizing to {as_scheme(scheme)}"
    with tqdm(chosen, desc=label, unit="layer", disable=not progress) as bar:
        rounded = [(group, _rounded(model, group[0], choice)) for group, choice in bar]
    uncalibrated: dict[str, str] = {}
    if inputs is not None:
        uncalibrated = calibrate(model, rounded, inputs, scales == "search", progress)
    layers = tuple(_report_on(group[0], weight) for group, weight in rounded)
    fake.stop(model)
    for group, weight in rounded:
        install_quantized(group, weight)
    support_frameworks(model)
    return Report(layers, skipped, uncalibrated)


def quantize_transform(
    model: nn.Module,
    scheme: SchemeOrMapping,
    *,
    skip: str | Iterable[str] = (),
    scales: ScaleRule = "search",
    activations: Activations | None = None,
) -> Callable[[str, Tensor], Tensor]:
    """``quantize_model`` for a model without values: a ``transform=`` for ``materialize_module``.

    It takes the same weights and gives the same bytes. The function gets a parameter's name in
    ``model`` and its values, and raises ValueError if ``model`` has no such parameter.
    """
    check_scale_rule("quantize_transform", scales)
    check_activations("quantize_transform", activations)
    refuse_shards(slots_of(model, "quantize_transform"), "quantize_transform")
    plan = choose_weights(model, scheme, skip, scales, activations)
    chosen = {slot.name: (group, choice) for group, choice in plan.chosen for slot in group}
    parameters = model.named_parameters(remove_duplicate=False)
    shapes = {name: parameter.shape for name, parameter in parameters}
    support_frameworks(model)

    def transform(name: str, tensor: Tensor) -> Tensor:
        if shapes.get(name) != tensor.shape:
            raise ValueError(
                f"quantize_transform: {name!r} of shape {tuple(tensor.shape)} is not a parameter "
                "of the model. Make the transform from the module that you materialize."
            )
        if name not in chosen:
            return tensor
        group, choice = chosen[name]
        weight = choice.quantize("quantize_transform", name, tensor)
        remember_if_frozen(group)
        return nn.Parameter(weight, requires_grad=False)

    return transform


def set_activations(model: nn.Module, activations: Activations | None) -> nn.Module:
    """Sets the format that every quantized weight's inputs are rounded to, and returns the model.

    None makes them exact. No weight's values change. A weight whose format changes loses its
    calibrated ``input_scale``. Call it before sharding or offloading; on any error nothing changes.
    """
    check_activations("set_activations", activations)
    slots = slots_of(model, "set_activations")
    refuse_shards(slots, "set_activations")
    warn_of_fsdp(slots, "set_activations")
    weights = {s.name: s.tensor for s in slots if isinstance(s.tensor, QuantizedTensor)}
    if not weights:
        raise ValueError(
            "set_activations: the model has no quantized weight. Call quantize_model(model, "
            f"scheme, activations={activations!r})."
        )
    if name := next((name for name, weight in weights.items() if weight.is_meta), None):
        raise ValueError(
            f"set_activations: {name!r} is on the meta device, and the weight that takes its place "
            "brings its own activations. Call it after loading and before offloading."
        )
    for weight in weights.values():
        weight._set_activations(activations)
    return model


def dequantize_model(model: nn.Module) -> nn.Module:
    """Replaces each quantized weight by a tensor of its rounded values, and returns the model.

    Ties are kept, and a weight is trainable again unless it was frozen before it was quantized.
    Inputs are no longer rounded. FSDP2's shards stay frozen, and every rank must call it for them.
    """
    dequantize_weights(model)
    forget_quantization(model)
    return model
