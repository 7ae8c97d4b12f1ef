"""NVIDIA's Model Optimizer: NVFP4, FP8 and the MX formats, alone or mixed."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from fewbits.kernels import E2M1, E4M3

from .base import Layout, Parts, Settings
from .fp8 import Fp8, fp8_recipes
from .packing import Recipe

_MIXED = "MIXED_PRECISION"
# A group_size in the settings replaces each side of a block that is over 1 here.
_RECIPES = {
    "NVFP4": Recipe(E2M1, (1, 16), "nvfp4", True),
    "NVFP4_AWQ": Recipe(E2M1, (1, 16), "nvfp4", True),
    "W4A16_NVFP4": Recipe(E2M1, (1, 16)),
    "W4A8_NVFP4_FP8": Recipe(E2M1, (1, 32), "fp8", True),
    "FP8": Recipe(E4M3, (None, None), "fp8", True),
    "FP8_PER_CHANNEL_PER_TOKEN": Recipe(E4M3, (1, None), "fp8"),
    "FP8_PB_WO": Recipe(E4M3, (128, 128)),
    "MXFP8": Recipe(E4M3, (1, 32), "mxfp8"),
    "MXFP4": Recipe(E2M1, (1, 32), "mxfp4"),
    "W4A16_MXFP4": Recipe(E2M1, (1, 32)),
    "W4A8_MXFP4_FP8": Recipe(E2M1, (1, 32), "fp8", True),
}
_INTEGERS = {"W4A16_AWQ": 4, "W4A8_AWQ": 4, "W8A16": 8, "W8A8_SQ_PER_CHANNEL": 8}


def _recipe_of(settings: Any) -> Recipe:
    if not isinstance(settings, dict):
        raise ValueError(f"its quantized_layers hold {settings!r:.80}, not a JSON object")
    algorithm, size = str(settings.get("quant_algo")).upper(), settings.get("group_size")
    if algorithm not in _RECIPES:
        kind = f", which stores int{_INTEGERS[algorithm]} weights" if algorithm in _INTEGERS else ""
        raise ValueError(
            f"it is quantized with ModelOpt's {algorithm!r:.80}{kind}. Of ModelOpt's formats, only "
            f"{', '.join(_RECIPES)} and mixtures of them can be read"
        )
    recipe = _RECIPES[algorithm]
    height, width = recipe.block
    if size is None or width is None or size == width:
        return recipe
    if type(size) is not int or size < 1:
        raise ValueError(f"its group_size is {size!r:.80}, not a positive integer")
    if recipe.activations not in (None, "fp8"):
        recipe = recipe._replace(activations=f"{recipe.activations} in blocks of {size}")
    return recipe._replace(block=(1 if height == 1 else size, size))


class ModelOpt(Layout):
    METHOD = "modelopt"
    ENTRIES: ClassVar = Fp8.ENTRIES | {
        "scales": ("{layer}weight_scale", *Fp8.ENTRIES["scales"]),
        "multiplier": ("{layer}weight_scale_2",),
    }

    def parse(self, settings: Settings) -> list[Recipe]:
        self._layers: dict[str, Recipe] = {}
        if settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme"):
            self.note_kv_cache()
        if "quant_algo" not in settings:
            raise ValueError("its settings for ModelOpt have no quant_algo")
        if settings["quant_algo"] is None:  # only the KV cache is quantized
            return []
        if str(settings["quant_algo"]).upper() != _MIXED:
            return [_recipe_of(settings)]
        if not isinstance(layers := settings.get("quantized_layers"), dict):
            raise ValueError(f"its quant_algo is {_MIXED}, but it has no quantized_layers")
        self._layers = {layer: _recipe_of(each) for layer, each in layers.items()}
        # NVIDIA's DeepSeek-V4 keeps all but the experts as DeepSeek stored them.
        others = fp8_recipes(settings) if settings.get("quant_method") == Fp8.METHOD else []
        return [*self._layers.values(), *others]

    def group(self, entries: Mapping[str, Path]) -> dict[str, list[str]]:
        """Before W4A16_NVFP4 had its name, a weight-only export differed only in its entries."""
        has = {
            end: any(e.endswith(end) for e in entries) for end in ("weight_scale", "input_scale")
        }
        is_weight_only = has["weight_scale"] and not has["input_scale"]
        match self.recipes:
            case [Recipe(needs_input_scale=True) as recipe] if is_weight_only:
                self.recipes = [Recipe(recipe.element, recipe.block)]
                self.note("inputs", "The checkpoint has no input scales, so inputs stay unrounded.")
        return super().group(entries)

    def recipe_named_for(self, layer: str) -> Recipe | None:
        while layer and layer not in self._layers:  # experts are listed by their parent
            layer = layer.rpartition(".")[0]
        return self._layers.get(layer)

    def arrange(self, name: str, parts: Parts) -> bool:
        codes, scales = parts["codes"], parts["scales"]
        if codes.ndim == 2 and scales.ndim == 4 and scales.shape[1::2] == (1, 1):
            parts["scales"] = scales[:, 0, :, 0]
        # The experts of Llama 4 and gpt-oss are packed along their inputs, which come first.
        if codes.ndim != 3 or name.endswith(".weight"):
            return False
        parts["codes"] = codes.mT.contiguous()
        parts["scales"] = scales.mT if scales.ndim == 3 else scales
        return True
