"""compressed-tensors, which llm-compressor writes."""

from __future__ import annotations

import re
from typing import Any, ClassVar

from fewbits.kernels import E2M1, E2M3, E4M3

from .base import Layout, Parts, Settings
from .packing import Block, Recipe, dynamic_fp8

COMPRESSED_TENSORS = "compressed-tensors"
_ELEMENTS = {4: E2M1, 6: E2M3, 8: E4M3}
# A transform in these places is part of the stored weights.
_FOLDED = "weight_input", "weight_output"


def _block_of(weights: Any) -> Block:
    match weights:
        case {"type": "int", "num_bits": int(bits)}:
            raise ValueError(
                f"it has compressed-tensors' int{bits} weights, and only floating-point ones can "
                "be read"
            )
        case {"symmetric": False}:
            pass
        case {"type": "float", "num_bits": 4 | 6 | 8, "block_structure": [int(rows), int(cols)]}:
            return rows, cols
        case {"type": "float", "num_bits": 4 | 6 | 8, "strategy": "channel"}:
            return 1, None
        case {"type": "float", "num_bits": 4 | 6 | 8, "group_size": int(size)} if size > 0:
            return 1, size
        case {"type": "float", "num_bits": 4 | 6 | 8, "strategy": "tensor"}:
            return None, None
    raise ValueError(
        f"only symmetric FP4, FP6 and FP8 weights can be read, and it has {weights!r:.200}"
    )


def _rounding_of(inputs: Any) -> tuple[str | None, bool]:
    if inputs is None:
        return None, False
    if not isinstance(inputs, dict):
        raise ValueError(f"its input_activations are {inputs!r:.80}, not a JSON object")
    kind = inputs.get("type"), inputs.get("num_bits"), inputs.get("strategy") or "tensor"
    width, is_mx = inputs.get("group_size"), inputs.get("scale_dtype") == "torch.uint8"
    match *kind, inputs.get("dynamic", False):
        case _ if inputs.get("symmetric") is False:
            pass
        case "float", 8, "tensor", False:
            return "fp8", True
        case "float", 8, "token", True:
            return "fp8", False
        case "float", 8, "group", True if isinstance(width, int):
            return dynamic_fp8(width, is_mx), False
        case "float", 4, "tensor_group", "local" if width == 16:
            return "nvfp4", True
        case "float", 4, "group", True if width == 32:
            return "mxfp4", False
    return "{!s:.20}{!s:.20} with the strategy {!r:.20}".format(*kind), False


def _is_folded(transforms: Any) -> bool:
    try:
        groups = transforms["config_groups"].values()
        return all(each["location"] in _FOLDED for group in groups for each in group["apply"])
    except (TypeError, KeyError, AttributeError):
        return False


class CompressedTensors(Layout):
    METHOD = COMPRESSED_TENSORS
    ENTRIES: ClassVar = {
        "codes": ("{name}", "{name}_packed"),
        "scales": ("{name}_scale",),
        "divisor": ("{name}_global_scale",),
        "input_multiplier": ("{layer}input_scale",),
        "input_divisor": ("{layer}input_global_scale",),
        "zero_points": ("{name}_zero_point",),
        "input_zero_points": ("{layer}input_zero_point",),
        "order": ("{name}_g_idx",),
        "shape": ("{name}_shape",),
    }

    def _check_extras(self, settings: Settings) -> None:
        if (transforms := settings.get("transform_config")) and not _is_folded(transforms):
            raise ValueError(
                "its transform_config rotates activations as the model runs, which is not supported"
            )
        match settings.get("sparsity_config"):
            case {"format": kind} if kind != "dense":
                raise ValueError(f"its weights are stored as {kind!r:.80}, which is not supported")
            case {"format": "dense"}:
                self.note(
                    "sparsity",
                    "The checkpoint's sparsity_config is neither used nor converted. Its weights "
                    "keep their zeros, and are multiplied as dense ones.",
                )
        if settings.get("kv_cache_scheme"):
            self.note_kv_cache()

    def parse(self, settings: Settings) -> list[Recipe]:
        self._check_extras(settings)
        self._targets: dict[str, Recipe] = {}
        groups, recipes = settings.get("config_groups") or {}, []
        if not (isinstance(groups, dict) and all(isinstance(g, dict) for g in groups.values())):
            raise ValueError("its config_groups are not JSON objects")
        for group in groups.values():
            weights, targets = group.get("weights"), group.get("targets")
            if group.get("output_activations") or (group.get("input_activations") and not weights):
                self.note(
                    "outputs",
                    "The checkpoint rounds activations that are not the input of a quantized "
                    "weight. They stay unrounded, also in a converted folder.",
                )
            if weights is not None:
                block, rounding = _block_of(weights), _rounding_of(group.get("input_activations"))
                recipes.append(Recipe(_ELEMENTS[weights["num_bits"]], block, *rounding))
                for target in targets if isinstance(targets, list) else ():
                    self._targets[str(target)] = recipes[-1]
        return recipes

    def recipe_named_for(self, layer: str) -> Recipe | None:
        """In the library's order: the name, then patterns in sorted order, then the class."""
        if layer in self._targets:
            return self._targets[layer]
        for target in sorted(each for each in self._targets if each.startswith("re:")):
            try:
                if re.match(target.removeprefix("re:"), layer):
                    return self._targets[target]
            except re.error as error:
                raise ValueError(f"its target {target!r:.80} is no pattern: {error}") from None
        return self._targets.get("Linear")

    def arrange(self, name: str, parts: Parts) -> bool:
        zero_points = [
            parts[role] for role in ("zero_points", "input_zero_points") if role in parts
        ]
        if "order" in parts or any((each != 0).any() for each in zero_points):
            raise ValueError(
                f"{name!r} has zero points or reordered groups, which are not supported"
            )
        return False
