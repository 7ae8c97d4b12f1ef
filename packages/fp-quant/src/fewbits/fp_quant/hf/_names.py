"""Maps a checkpoint's tensors to a model's and back. transformers renames and fuses them."""

from __future__ import annotations

import collections
import copy
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    PrefixChange,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from .._io.folder.reader import Checkpoint
from .._tensor.quantized import QuantizedTensor
from .._validation import prefix_errors
from .._weights import smoothing
from ._rearranging import Tensors, on_packed_rows, swap_inputs_and_outputs


def _split(conversions: list[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    return renamings, [each for each in conversions if isinstance(each, WeightConverter)]


def _separate_experts() -> list[Any]:
    """Quantizers store experts one by one, even where transformers expects only stacks."""
    gate, up, down = (rf"\.experts.*.{part}_proj.weight" for part in ("gate", "up", "down"))
    return [
        WeightConverter([gate, up], ".experts.gate_up_proj", [MergeModulelist(0), Concatenate(1)]),
        WeightConverter(down, ".experts.down_proj", [MergeModulelist(0)]),
    ]


def _holds_inputs_first(model: Any, stack: str) -> bool:
    """Llama 4's stacks are [experts, inputs, outputs]."""
    experts = model.get_submodule(stack.rpartition(".")[0])
    if hasattr(experts, "gate_up_proj_bias"):  # as in gpt-oss, where gate and up are interleaved
        raise ValueError(f"The experts of {stack!r} are stored one by one, which is not supported.")
    return bool(experts.gate_up_proj.shape[1] == experts.down_proj.shape[2])


@dataclass
class _Step:
    """Tensors that are converted together. Without a converter, it is one that is renamed."""

    target: str
    converter: Any = None
    patterns: dict[str, str | None] = field(default_factory=dict)
    then_transpose: bool = False

    def run(self, model: Any, read: Callable[[str], Tensor]) -> Tensors:
        def convert(tensors: Tensors) -> Tensors:
            converter = copy.deepcopy(self.converter)
            for name, tensor in tensors.items():
                converter.add_tensor(self.target, name, self.patterns[name], tensor)
            results = converter.convert(self.target, model=model, config=model.config)
            return {n: t[0] if isinstance(t, list) else t for n, t in results.items()}

        tensors = {name: read(name) for name in self.patterns}
        if self.converter is None:
            return {self.target: tensors.popitem()[1]}
        match self.converter.operations, [*tensors.values()]:
            case [Transpose(dim0=1, dim1=2, check_dims=True)], [QuantizedTensor(ndim=3) as stack]:
                if stack._transposed or stack.shape != model.get_parameter(self.target).shape:
                    stack = swap_inputs_and_outputs(self.target, stack)
                return {self.target: stack}
        results = on_packed_rows(convert, tensors)
        if self.then_transpose:  # a packed weight keeps its rows, each of which is an output
            turned = results[self.target].mT
            return {
                self.target: turned if isinstance(turned, QuantizedTensor) else turned.contiguous()
            }
        return results


def _add(steps: dict[str, _Step], name: str, target: str, pattern: Any, converters: Any) -> _Step:
    converter = next((each for each in converters if pattern in each.source_patterns), None)
    step = steps.setdefault(target, _Step(target, converter))
    if step.patterns and None in (converter, step.converter):
        raise ValueError(f"The checkpoint has two tensors that both become {target!r}.")
    step.patterns[name] = pattern
    return step


def _check_experts(checkpoint: Checkpoint, step: _Step, model: Any) -> None:
    """transformers stacks whatever it finds, so after a gap every expert would be another."""
    if not any(isinstance(each, MergeModulelist) for each in step.converter.operations):
        return
    numbers = collections.defaultdict(set)
    for name in step.patterns:
        if parts := re.fullmatch(r"(.*\.experts\.)([0-9]{1,9})(\..*)", name):
            numbers[parts[1], parts[3]].add(int(parts[2]))
    count = len(model.get_parameter_or_buffer(step.target))
    for (before, after), found in numbers.items():
        if missing := set(range(count)) - found:
            path = checkpoint.file_of(f"{before}{min(found)}{after}")
            raise ValueError(
                f"Cannot use {str(path)!r}: its config.json implies {count} experts, but "
                f"'{before}{min(missing)}{after}' is in no shard."
            )


def places_of(names: Iterable[str], model: Any, conversions: list[Any]) -> dict[str, str]:
    """Where the tensors of a fewbits folder go. Their names may be an older transformers'."""
    state, prefix, renamings = model.state_dict(), model.base_model_prefix, _split(conversions)[0]
    places = {}
    for name in names:
        tries = (rename_source_key(name, each, [], prefix, state)[0] for each in ([], renamings))
        places[name] = name if name in state else next((n for n in tries if n in state), name)
    return places


def add_pre_quant_scales(checkpoint: Checkpoint, model: Any) -> None:
    """Makes a place in the model for each that the checkpoint has."""
    scales = filter(smoothing.is_scale, checkpoint.parts)
    if weights := [name.removesuffix(smoothing.NAME) + "weight" for name in scales]:
        places = places_of(weights, model, get_model_conversion_mapping(model)).values()
        with prefix_errors(f"Cannot use {str(checkpoint.folder)!r}"):
            smoothing.add_scales(model, (p.removesuffix("weight") + smoothing.NAME for p in places))


class Incoming:
    """A checkpoint's tensors under the model's names. Those it has no place for keep theirs."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self._checkpoint, self._model = checkpoint, model
        self.steps: dict[str, _Step] = {}
        names = sorted(checkpoint.parts, key=dot_natural_key)
        conversions = get_model_conversion_mapping(model)
        if checkpoint.has_model_names:
            for name, place in places_of(names, model, conversions).items():
                _add(self.steps, name, place, None, [])
            return
        state, prefix = model.state_dict(), model.base_model_prefix
        (renamings, converters), fallbacks = _split(conversions), _separate_experts()
        for name in names:
            for tried in converters, fallbacks:
                target, pattern = rename_source_key(name, renamings, tried, prefix, state)
                if target in state and (tried is converters or pattern):
                    step = _add(self.steps, name, target, pattern, tried)
                    step.then_transpose = tried is fallbacks and _holds_inputs_first(model, target)
                    break
            else:
                _add(self.steps, name, name, None, [])
        for step in self.steps.values():
            if step.converter is not None:
                _check_experts(checkpoint, step, model)

    def read(self, target: str) -> Tensors:
        """The step's results, of which ``target`` is the first."""
        return self.steps[target].run(self._model, self._checkpoint.read)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for target in self.steps:
            yield from self.read(target).items()


def _is_undone(conversion: Any) -> bool:
    """Of the prefixes that transformers may drop, only that of CLIP's towers is always stored."""
    if not isinstance(conversion, PrefixChange):
        return True
    prefix, tower = conversion.prefix_to_remove, conversion.scope_prefix or ""
    return prefix in ("vision_model", "text_model") and not tower.endswith(prefix)


class Outgoing:
    """A model's tensors under the names and in the shapes that the hub's checkpoints have."""

    def __init__(self, model: Any) -> None:
        if scale := next(filter(smoothing.is_scale, model.state_dict()), None):
            raise ValueError(
                f"compressed-tensors has no place for AWQ's {scale!r}, without which the model "
                "is wrong. Use the fewbits format."
            )
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        self._renamings, converters = _split(
            [each.reverse_transform() for each in conversions[::-1] if _is_undone(each)]
        )
        self._model = model
        self._waiting: Tensors = {}
        steps: dict[str, _Step] = {}
        self._step_of: dict[str, _Step] = {}
        for name in sorted(model.state_dict(), key=dot_natural_key):
            target, pattern = rename_source_key(name, [], converters)
            self._step_of[name] = _add(steps, name, target, pattern, converters)

    def add(self, name: str, tensor: Tensor) -> Tensors:
        """What can be stored now. A tensor waits for the others that it is converted with."""
        step = self._step_of.get(name)
        if step is None:
            return {name: tensor}
        self._waiting[name] = tensor
        if not step.patterns.keys() <= self._waiting.keys():
            return {}
        results = step.run(self._model, self._waiting.pop)
        return {rename_source_key(n, self._renamings, [])[0]: t for n, t in results.items()}

    def finish(self) -> None:
        if self._waiting:
            raise ValueError(f"{min(self._waiting)!r} lacks a tensor that it is stored with.")
