"""What all layouts share: finding each weight's entries, and making one tensor of them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, get_args

import torch
from torch import Tensor

from fewbits.kernels import Activations

from ...._tensor.quantized import QuantizedTensor, swap_last, wrap
from .packing import Recipe, Stack, positive_scales

Settings = dict[str, Any]
# The parts of one weight, by their roles.
Parts = dict[str, Tensor]

_KV_CACHE = re.compile(
    r"(.*\.)?((q|k|v|kv|prob)_(global_scale|scale|zero_point)|[kv]_proj\.[kv]_bias)"
)
_ACTIVATIONS = re.compile(r"(.*\.)?(input|output|activation)_(global_scale|scale(_ub)?|zero_point)")
WEIGHT_SCALES = re.compile(r".*[._]weight_(global_scale|scale(_2|_inv)?)")


class Layout:
    """A subclass says what its entries are called, and turns its settings into ``recipes``.

    ``ENTRIES`` has the spellings of each role. In them, ``{name}`` is the weight's name in full,
    and ``{layer}`` is ``"up_proj."`` for ``up_proj.weight`` and ``"up_proj_"`` for a stack of
    experts called ``up_proj``. The roles are ``codes`` and their block ``scales``; a global
    ``multiplier`` or ``divisor``; and an ``input_multiplier`` or ``input_divisor``.
    """

    METHOD: ClassVar[str]
    ENTRIES: ClassVar[dict[str, tuple[str, ...]]]

    def __init__(self, settings: Settings) -> None:
        # For each kind of thing in the checkpoint that we do not use, what the user is told.
        self.notes: dict[str, str] = {}
        self._entries: dict[str, dict[str, str]] = {}
        self.recipes = list(dict.fromkeys(self.parse(settings)))

    def parse(self, settings: Settings) -> list[Recipe]:
        """Raises ValueError for what we would misread."""
        raise NotImplementedError

    def recipe_named_for(self, layer: str) -> Recipe | None:
        """Asked only about a layer whose tensors fit several recipes."""
        return None

    def arrange(self, name: str, parts: Parts) -> bool:
        """Reshapes the parts so that rows are outputs. True if the model holds the transpose."""
        return False

    def note(self, kind: str, message: str) -> None:
        self.notes.setdefault(kind, message)

    def note_kv_cache(self) -> None:
        self.note(
            "cache",
            "The checkpoint quantizes the KV cache, and fewbits does not. The cache keeps the "
            "model's dtype, and a converted folder has no scales for it.",
        )

    def _note_unused(self, entry: str, kind: str, reason: str) -> None:
        self.note(
            kind,
            f"The checkpoint's scales for {kind}, such as {entry!r}, are neither used nor "
            f"converted, since {reason}.",
        )

    def _find(self, name: str, entries: Mapping[str, Path]) -> dict[str, str]:
        layer = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        found = {}
        for role, spellings in self.ENTRIES.items():
            spelled = {each.format(name=name, layer=layer) for each in spellings}
            match sorted(each for each in spelled if each in entries):
                case [entry]:
                    found[role] = entry
                case [first, second, *_]:
                    raise ValueError(
                        f"{name!r} has both {first!r} and {second!r} in {entries[second].name!r}"
                    )
        return found

    def group(self, entries: Mapping[str, Path]) -> dict[str, list[str]]:
        """Each tensor's name, with the entries that store it. ``entries`` gives their shards."""
        suffixes = [spelling.removeprefix("{name}") for spelling in self.ENTRIES["codes"]]
        for entry in entries:
            for name in (entry.removesuffix(each) for each in suffixes if entry.endswith(each)):
                if "scales" in (found := self._find(name, entries)):
                    self._entries[name] = found
                elif name != entry and name.endswith((".weight", "_proj")):
                    raise ValueError(f"{entry!r} is in {entries[entry].name!r}, but not its scales")
        groups = {name: list(found.values()) for name, found in self._entries.items()}
        taken = {entry for group in groups.values() for entry in group}
        for entry in (entry for entry in entries if entry not in taken):
            if WEIGHT_SCALES.fullmatch(entry):
                raise ValueError(
                    f"{entry!r} is in {entries[entry].name!r}, but its weight or block scales "
                    "are missing"
                )
            if _KV_CACHE.fullmatch(entry):
                self.note_kv_cache()
            elif _ACTIVATIONS.fullmatch(entry):
                self._note_unused(entry, "other activations", "no quantized weight takes them")
            else:
                groups[entry] = [entry]
        return groups

    def _recipe(self, name: str, stack: Stack) -> Recipe:
        fitting = stack.fitting(self.recipes)
        if len(fitting) == 1:
            return fitting[0]
        if (named := self.recipe_named_for(name.removesuffix(".weight"))) is None:
            raise ValueError(
                f"{name!r} fits several formats, and its quantization settings do not say which "
                "one it has"
            )
        return stack.fitting([named])[0]

    def _scale(
        self, name: str, parts: Parts, experts: int, role: str, inverse: str
    ) -> Tensor | None:
        for each in (each for each in (role, inverse) if each in parts):
            scale = positive_scales(self._entries[name][each], parts[each], experts)
            return scale if each == role else scale.reciprocal()
        return None

    def _rounding(
        self, name: str, recipe: Recipe, parts: Parts, experts: int
    ) -> tuple[Any, Tensor | None]:
        """The weight's activations and input scale."""
        roles = ["input_multiplier", "input_divisor"]
        stored = [self._entries[name][role] for role in roles if role in parts]
        if recipe.activations not in (None, *get_args(Activations)):
            self.note(
                str(recipe.activations),
                f"The checkpoint rounds the inputs of weights such as {name!r} to "
                f"{recipe.activations}, which fewbits does not have. They stay unrounded, also in "
                "a converted folder.",
            )
            return None, None
        if not recipe.needs_input_scale:
            if stored:
                self._note_unused(stored[0], "inputs", "its settings do not ask for them")
            return recipe.activations, None
        if not stored:
            raise ValueError(f"{name!r} lacks the input scale that its activations need")
        # Ours are as in compressed-tensors: nvfp4's divides, and fp8's multiplies.
        wanted, inverse = reversed(roles) if recipe.activations == "nvfp4" else roles
        return recipe.activations, self._scale(name, parts, experts, wanted, inverse)

    def is_quantized(self, name: str) -> bool:
        return name in self._entries

    def assemble(self, name: str, entries: Parts, dtype: torch.dtype) -> QuantizedTensor:
        parts = {role: entries[entry] for role, entry in self._entries[name].items()}
        transposed = self.arrange(name, parts)
        stack = Stack(name, parts["codes"], parts["scales"])
        recipe = self._recipe(name, stack)
        packed = stack.packed(
            recipe, self._scale(name, parts, stack.experts, "divisor", "multiplier")
        )
        activations, input_scale = self._rounding(name, recipe, parts, stack.experts)
        shape = swap_last((*parts["codes"].shape[:-1], packed.cols), transposed)
        return wrap(
            packed, shape, dtype, transposed, activations=activations, input_scale=input_scale
        )
