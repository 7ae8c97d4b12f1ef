"""What the switches for training frameworks share: their options, and a record of the scales.

A framework may load a checkpoint's weights before the switch can convert the model, or save only
some of the state dict. So each switch keeps the scales in the state that is saved for it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .convert import convert
from .plain import modules_with_scales
from .selection import Recipes, Skip, recipe_rules, skipped_modules

DEFAULT_SKIP = ("lm_head",)
RECORD_VERSION = 1


class Conversion:
    """The arguments of ``convert``, for a model that the framework will hand over later."""

    def __init__(
        self, operation: str, recipe: Recipes, skip: Skip, options: dict[str, Any]
    ) -> None:
        rules = recipe_rules(operation, recipe)
        self._recipe = rules if isinstance(recipe, Mapping) else str(recipe)
        self._skip = skip if callable(skip) else [skip] if isinstance(skip, str) else list(skip)
        self._options = options

    def apply(self, model: nn.Module) -> None:
        # Unlike a user's own patterns, the default may match nothing.
        is_default = self._skip == list(DEFAULT_SKIP)
        skipped = skipped_modules(model, _output_layers(model) if is_default else self._skip)
        skipped |= _adapters(model)
        convert(model, self._recipe, skip=lambda _, module: module in skipped, **self._options)

    def as_json(self, model: nn.Module) -> dict[str, Any]:
        """Arguments that convert this model in the same way."""
        skip = self._skip
        if callable(skip):
            skipped = skipped_modules(model, skip)
            skip = [name for name, module in model.named_modules() if module in skipped]
        options = {name: value for name, value in self._options.items() if name != "group"}
        return {"recipe": self._recipe, "skip": skip, **options}


def _adapters(model: nn.Module) -> set[nn.Module]:
    """PEFT's layers are too thin to gain anything, and their scales would end up in its files."""
    return {
        layer
        for module in model.modules()
        for name, child in module.named_children()
        if name in getattr(type(module), "adapter_layer_names", ())
        for layer in child.modules()
    }


def _output_layers(model: nn.Module) -> list[str]:
    owners: list[Any] = [m for m in model.modules() if hasattr(type(m), "get_output_embeddings")]
    declared = [owner.get_output_embeddings() for owner in owners]
    return [
        name
        for name, module in model.named_modules()
        if name.rpartition(".")[2] in DEFAULT_SKIP or module in declared
    ]


def record_scales(model: nn.Module) -> dict[str, Any]:
    """Numbers and lists only, which JSON holds exactly."""
    scales = {
        name: {key: layer.get_buffer(key).tolist() for key in layer._scale_buffer_names()}
        for name, layer in modules_with_scales(model).items()
    }
    return {"version": RECORD_VERSION, "scales": scales}


def restore_scales(operation: str, model: nn.Module, record: Mapping[str, Any]) -> None:
    """A layer whose recipe has changed since the record was made starts afresh."""
    if record.get("version") != RECORD_VERSION:
        raise ValueError(
            f"{operation}: the checkpoint's scales are in format {record.get('version')}, and this "
            f"release reads format {RECORD_VERSION}. Upgrade fewbits-scaling-meta."
        )
    for name, layer in modules_with_scales(model).items():
        values = record["scales"].get(name, {})
        if values.keys() == set(layer._scale_buffer_names()):
            state = {k: torch.tensor(v, dtype=layer.get_buffer(k).dtype) for k, v in values.items()}
            layer.load_state_dict(state, strict=False)
