"""Runs a model on one input, and finds its predictions and the positions that count."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._calibration.inputs import Input
from .._internals import tree_map_only

IGNORED_LABEL = -100


class Outputs(NamedTuple):
    """``values`` is [sequences, positions, features], and the others are [sequences, positions]."""

    values: Tensor
    are_logits: bool
    counted: Tensor
    # The right class at each counted position, if the input says.
    targets: Tensor | None = None
    # Whether the features are really one number for each item of the batch, such as a score.
    are_numbers: bool = False


def _first_floats(output: object) -> Tensor | None:
    if isinstance(output, Tensor):
        return output if output.is_floating_point() and output.ndim else None
    parts = output.values() if isinstance(output, Mapping) else output
    if isinstance(output, Mapping | list | tuple):
        return next((found for part in parts if (found := _first_floats(part)) is not None), None)  # type: ignore[attr-defined]
    return None


def _named(output: object, name: str) -> Tensor | None:
    value = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    return value if isinstance(value, Tensor) else None


def _is_encoder_decoder(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False) is True


def _predicts_next_token(model: Any) -> bool:
    """A module that is not from transformers does not say, and most such models do."""
    return not _is_encoder_decoder(model) and getattr(model, "can_generate", lambda: True)()


def _vocabulary_sizes(model: nn.Module) -> set[int]:
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    return {table.num_embeddings for table in tables}


def _interpret(model: nn.Module, batch: Input, output: object) -> Outputs:
    given = {"input_ids": batch} if isinstance(batch, Tensor) else batch
    logits = _named(output, "logits")
    found = logits, _named(output, "sentence_embedding"), _first_floats(output)
    values = next((each for each in found if each is not None), None)
    if values is None:
        raise TypeError(f"its output, a {type(output).__name__}, holds no floating-point tensor")

    def per_position(name: str) -> Tensor | None:
        value = given.get(name)
        fits = isinstance(value, Tensor) and value.shape == values.shape[:-1]
        return value.to(values.device).reshape(len(values), -1) if fits else None  # type: ignore[union-attr]

    if values.ndim not in (2, 3) or values.shape[-1] == 1:  # an image, or a regression's numbers
        flat = values.reshape(len(values) if values.ndim > 3 else 1, 1, -1)
        counted = flat.new_ones(flat.shape[:2], dtype=torch.bool)
        return Outputs(flat, False, counted, are_numbers=values.ndim <= 3)
    tokens, labels = (
        None if (ids := per_position(name)) is None or ids.is_floating_point() else ids
        for name in ("input_ids", "labels")
    )
    is_unnamed = logits is None and not hasattr(model, "can_generate") and tokens is not None
    are_logits = logits is not None or (is_unnamed and values.shape[-1] in _vocabulary_sizes(model))
    mask = per_position("decoder_" * _is_encoder_decoder(model) + "attention_mask")
    rows = values if values.ndim == 3 else values[:, None]
    counted = rows.new_ones(rows.shape[:2], dtype=torch.bool) if mask is None else mask != 0
    if not are_logits:
        return Outputs(rows, False, counted)
    if tokens is not None and values.ndim == 3 and _predicts_next_token(model):
        labels = (tokens if labels is None else labels).roll(-1, 1)
        counted = counted & F.pad(counted[:, 1:], (0, 1))
    if labels is not None:
        counted = counted & (labels != IGNORED_LABEL)
    return Outputs(rows, True, counted, labels)


def outputs_of(
    model: nn.Module, batch: Input, subject: str, weights: dict[str, Tensor] | None = None
) -> Outputs:
    """``weights`` stand in for the model's own. ``subject`` names the model and input in errors."""
    if not isinstance(batch, Tensor | Mapping):
        raise TypeError(
            f"{subject} needs a tensor or a dict of keyword arguments, not {type(batch).__name__}."
        )
    device = next((parameter.device for parameter in model.parameters()), None)
    device = None if device == torch.device("meta") else device  # offloaded: its hooks move inputs
    batch = batch if isinstance(batch, Tensor) else dict(batch)
    # A copy, because a model may write to its input.
    own = tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), batch)
    args, kwargs = ((own,), {}) if isinstance(own, Tensor) else ((), own)
    try:
        if weights is None:
            return _interpret(model, batch, model(*args, **kwargs))
        return _interpret(model, batch, torch.func.functional_call(model, weights, args, kwargs))
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{subject} failed with {type(error).__name__}: {error}") from error


def divergence(expected: Tensor, found: Tensor) -> Tensor:
    """KL(expected || found) for each row of log-probabilities."""
    terms = F.kl_div(found, expected, reduction="none", log_target=True)
    # Models that mask tokens give -inf, and 0 * inf would be NaN.
    return terms.masked_fill_(expected.isneginf(), 0).sum(-1)
