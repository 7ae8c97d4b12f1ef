"""Quantizes and restores whole models, in place."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn
from tqdm.auto import tqdm

from fewbits.kernels import Scheme

from ._quantize import ScaleRule, as_scheme, pack_finite, relative_error
from ._report import LayerReport, Report
from ._selection import Selection, stores_inputs_first
from ._slots import Slot, install_plain, install_quantized, slots_of, tied_groups
from ._tensor import QuantizedTensor, matrix_shape, wrap


def _quantize_weight(
    slot: Slot, scheme: Scheme, scales: ScaleRule
) -> tuple[QuantizedTensor, LayerReport]:
    weight, transposed = slot.tensor.detach(), stores_inputs_first(slot)
    subject = f"quantize_model: {slot.name!r}"
    if weight.is_meta:
        raise ValueError(
            f"{subject} is on the meta device and has no values. Load the weights first, or fill "
            "the model from a quantized file with load()."
        )
    stored = weight.mT if transposed else weight
    matrix = stored.reshape(matrix_shape(stored.shape)).contiguous()
    advice = f" Repair the checkpoint or pass skip=[{slot.name!r}]."
    packed = pack_finite(matrix, scheme, scales, subject, advice)
    quantized = wrap(packed, weight.shape, weight.dtype, transposed)
    sizes = weight.nbytes, quantized.packed_nbytes
    error = relative_error(matrix, packed)
    return quantized, LayerReport(slot.name, tuple(weight.shape), scheme, *sizes, error)


@torch.inference_mode(False)
def quantize_model(
    model: nn.Module,
    scheme: str | Scheme,
    *,
    skip: str | Iterable[str] = (),
    scales: ScaleRule = "search",
    progress: bool = True,
) -> Report:
    """Replaces the weights of linear layers by frozen QuantizedTensors. On any error, none is.

    It takes ``nn.Linear``, ``nn.MultiheadAttention``, transformers' ``Conv1D`` and 3-D expert
    weights, and keeps ties. Embeddings, the output head and anything tied to them are left alone.
    A ``skip`` pattern is a name or glob for any run of whole parts of a parameter's dotted name,
    such as ``"down_proj"`` or ``"layers.0"``; one that matches nothing raises ValueError.
    """
    scheme = as_scheme(scheme)
    if scales not in ("absmax", "search"):
        raise ValueError(f"quantize_model: scales must be 'absmax' or 'search', not {scales!r}.")
    slots = [slot for slot in slots_of(model, "quantize_model") if slot.is_parameter]
    selection = Selection(model, slots, skip)
    chosen, skipped = [], {}
    for group in tied_groups(slots):
        name, tensor = group[0].name, group[0].tensor
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"quantize_model: {name!r} is lazy. Run the model once first.")
        reason = selection.reason_to_leave(group)
        if reason is None:
            chosen.append(group)
        elif tensor.ndim >= 2:
            skipped[name] = reason
            skipped |= {slot.name: f"tied to {name}: {reason}" for slot in group[1:]}
    with tqdm(chosen, desc=f"Quantizing to {scheme}", unit="layer", disable=not progress) as bar:
        results = [_quantize_weight(group[0], scheme, scales) for group in bar]
    for group, (weight, _) in zip(chosen, results, strict=True):
        install_quantized(group, weight)
    return Report(tuple(layer for _, layer in results), skipped)


@torch.inference_mode(False)
def dequantize_model(model: nn.Module) -> nn.Module:
    """Gives every quantized weight a plain one with its rounded values, and returns the model.

    Ties are kept, and a weight is trainable again unless it was frozen before it was quantized.
    """
    groups = tied_groups(slots_of(model, "dequantize_model"))
    quantized = [group for group in groups if isinstance(group[0].tensor, QuantizedTensor)]
    weights = [group[0].tensor.dequantize().contiguous() for group in quantized]
    for group, weight in zip(quantized, weights, strict=True):
        install_plain(group, weight)
    return model
