"""A checkpoint that reads as if a LoRA adapter had been merged into it."""

from __future__ import annotations

import shutil
import warnings
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .._io.folder import files
from .._tensor.quantized import QuantizedTensor
from .._weights.choices import Plan
from ._config import FewbitsConfig, plan
from ._loading import Source
from ._names import Incoming
from ._rearranging import Tensors

if TYPE_CHECKING:
    from ._peft.merging import SavedAdapter

_TOKENIZER = "tokenizer*", "vocab.*", "merges.txt", "*.model", "*_tokens*.json"
_TEMPLATE = "chat_template.*", "additional_chat_templates/*"
_SETTINGS = "generation_config.json", "*processor_config.json"


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    names = files.companions(folder)
    return [name for name in names if any(fnmatchcase(name.as_posix(), p) for p in patterns)]


class _Merged(Incoming):
    def __init__(self, source: AdaptedSource) -> None:
        super().__init__(source.checkpoint, source.skeleton)
        self._source = source
        # A weight that the merge unties has no entry, and comes with the one that it was tied to.
        self.twins: dict[str, list[str]] = {}
        for group in source.untied:
            if stored := next((name for name in group if name in self.steps), None):
                self.twins[stored] = [name for name in group if name not in self.steps]

    def read(self, target: str) -> Tensors:
        results = {}
        for stored, tensor in super().read(target).items():
            for name in self.twins.get(stored, ()):
                results[name] = self._source.merged(name, tensor.clone())
            results[stored] = self._source.merged(stored, tensor)
        return results


class AdaptedSource(Source):
    """Raises ValueError at once for an adapter that does not fit, or that cannot be merged."""

    def __init__(
        self, model: str, adapter: Path, trust_remote_code: bool, allow_pickle: bool
    ) -> None:
        from ._peft.merging import Merger, SavedAdapter  # PEFT takes seconds to import

        super().__init__(model, trust_remote_code, allow_pickle)
        self.adapter = adapter
        self.untied: list[list[str]] = []
        try:
            saved = SavedAdapter(adapter, allow_pickle)
            self._resize_vocabulary(saved)
            self._merger = Merger(saved, self.skeleton)
            self._untie()
        except Exception as error:  # given a bad setting, PEFT raises all types
            raise ValueError(
                f"Cannot merge {str(adapter)!r} into {self.name!r}: {str(error).rstrip('.')}."
            ) from error
        if _matching(adapter, ("tokenizer_config.json",)):
            self.tokenizer_folder = adapter

    def _change_config(self, name: str, value: Any) -> None:
        """In the config and in its text_config, wherever the setting is."""
        settings = self.checkpoint.config
        text = self.config.get_text_config(), settings.get("text_config") or settings
        for config, written in (self.config, settings), text:
            if hasattr(config, name):
                setattr(config, name, value)
                written[name] = value
        self.build_skeleton()

    def _resize_vocabulary(self, saved: SavedAdapter) -> None:
        """An adapter that was trained with added tokens stores the whole embedding."""
        if self.skeleton.main_input_name != "input_ids":
            return
        table = self.skeleton.get_input_embeddings().weight
        name = next(name for name, weight in self.skeleton.named_parameters() if weight is table)
        if (shape := saved.shape_of(name)) and shape[0] != len(table):
            self._change_config("vocab_size", shape[0])

    def _untie(self) -> None:
        """Weights stay tied only if the adapter changes them alike."""
        groups: dict[str, list[str]] = {}
        for target, source in self.skeleton.all_tied_weights_keys.items():
            groups.setdefault(source, [source]).append(target)
        differing = [group for group in groups.values() if self._differ(group)]
        if not differing:
            return
        if not self.config.is_encoder_decoder:  # where T5's setting also scales the outputs
            self._change_config("tie_word_embeddings", False)
        if self.skeleton.all_tied_weights_keys:
            raise ValueError(f"it changes only some of the tied weights {differing[0]}")
        self.untied = list(groups.values())

    def _differ(self, group: list[str]) -> bool:
        incoming = Incoming(self.checkpoint, self.skeleton)
        stored = [name for name in group if name in incoming.steps]
        if not stored or self._merger.changed.isdisjoint(group):
            return False
        values = (self.merged(name, incoming.read(stored[0])[stored[0]]) for name in group)
        first = self.as_loaded(group[0], next(values))
        return any(not torch.equal(first, self.as_loaded(group[0], other)) for other in values)

    def merged(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in self._merger.changed:
            return tensor
        if isinstance(tensor, QuantizedTensor):
            tensor = tensor.dequantize().contiguous()
        if self._merger.replaces(name) or tensor.shape == self._shape_of(name):
            return self._merger.merged(name, self.as_loaded(name, tensor))
        return tensor  # checked() reports its shape

    def _shape_of(self, name: str) -> torch.Size:
        return torch.Size(self.skeleton.get_parameter_or_buffer(name).shape)

    def incoming(self) -> Incoming:
        return _Merged(self)

    def plan_on_quantized(self, config: FewbitsConfig | None) -> Plan:
        """Only merged weights are quantized again, and only if there is a config."""
        changed, steps = self._merger.changed, self.incoming().steps
        parts = self.checkpoint.parts
        packed = {name for name in steps if any(len(parts[n]) > 1 for n in steps[name].patterns)}
        cure = "Start from the unquantized model, or give them a fine --scheme, such as fp8."
        if config is not None:
            whole = plan(self.skeleton, config)
            chosen = [each for each in whole.chosen if each[0][0].name in changed]
            if any(choice.scheme.element.bits < 8 for _, choice in chosen):
                problem = "Rounding the merged weights again can erase much of a small update."
                warnings.warn(f"{problem} {cure}", stacklevel=1)
            return Plan(chosen, {}, {})
        problem = "unquantized, since rounding them again can erase much of a small update."
        if packed <= changed:
            raise ValueError(f"The merge would leave all weights {problem} {cure}")
        if unpacked := len(packed & changed):
            warnings.warn(f"The merge leaves {unpacked} weights {problem} {cure}", stacklevel=1)
        return Plan([], {}, {})

    def copy_settings(self, folder: Path) -> None:
        """Puts the tokenizer and settings of the fine-tuning in the place of the base model's."""
        if self.tokenizer_folder == self.adapter:
            for name in _matching(folder, _TOKENIZER + _TEMPLATE):
                (folder / name).unlink()
        for name in _matching(self.adapter, _TOKENIZER + _TEMPLATE + _SETTINGS):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(self.adapter / name, folder / name)
