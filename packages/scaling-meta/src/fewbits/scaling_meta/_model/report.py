"""What was converted, what was not, and how the matmuls run."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from fewbits.kernels._shared.tables import format_table

from .._linear.converted import ConvertedLayer
from .._linear.matmul import operand_dtype, tensor_core_obstacle
from .._linear.recipes import RECIPES
from .convert import layers_of, require_module
from .selection import mixin_for, obstacles


@dataclass(frozen=True, repr=False)
class Report:
    """Each is keyed by module name."""

    recipes: dict[str, str]
    paths: dict[str, str]
    skipped: dict[str, str]

    def __repr__(self) -> str:
        rows = [(name or "(model)", self.recipes[name], path) for name, path in self.paths.items()]
        rows += [(name or "(model)", "skipped", reason) for name, reason in self.skipped.items()]
        return format_table([("Layer", "Recipe", "Matmuls"), *rows])


def _path(layer: ConvertedLayer) -> str:
    keeps_no_history = layer.recipe == "delayed" and not layer.scaling_metas
    return _matmul(layer) + "; experts keep no history of scales" * keeps_no_history


def _matmul(layer: ConvertedLayer) -> str:
    weight = next(iter(layer._weights().values()))
    device, dtype = weight.device, layer._last_dtype or weight.dtype
    if obstacle := tensor_core_obstacle(layer.recipe, device, dtype):
        return f"decoded to {str(operand_dtype(device, dtype)).removeprefix('torch.')}: {obstacle}"
    return f"{RECIPES[layer.recipe].precision} tensor cores"


def report(model: nn.Module) -> Report:
    """Each layer's recipe and matmul kernel, for the dtype of its last call or else its weight."""
    require_module("report", model)
    layers, reasons = layers_of(model), obstacles(model)
    return Report(
        {name: layer.recipe for name, layer in layers.items()},
        {name: _path(layer) for name, layer in layers.items()},
        {
            name: reasons.get(module, "not chosen for conversion")
            for name, module in model.named_modules()
            if name not in layers and (module in reasons or mixin_for(module))
        },
    )
