"""Maps a checkpoint's tensors to a model's and back. transformers renames and fuses them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from .._io.folder.reader import Checkpoint
from .._tensor.quantized import QuantizedTensor, wrap
from .._tensor.rows import take_rows

Tensors = dict[str, Tensor]


def _split(conversions: list[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    return renamings, [each for each in conversions if isinstance(each, WeightConverter)]


def _dequantized(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor


def _on_packed_rows(convert: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
    """Runs a conversion on row numbers instead of values, then moves the packed rows alike."""
    packed = [tensor for tensor in tensors.values() if isinstance(tensor, QuantizedTensor)]
    if len(packed) < len(tensors):
        return convert({name: _dequantized(tensor) for name, tensor in tensors.items()})
    counts = [tensor.packed.rows for tensor in packed]
    numbers = torch.arange(sum(counts)).split(counts)
    is_transposed = any(tensor._transposed for tensor in packed)
    try:
        shapes = convert({n: torch.empty(t.shape, device="meta") for n, t in tensors.items()})
        # Two columns, because transformers 5.17 squeezes a single one away.
        stand_ins = (
            torch.stack([rows.view(t.shape[:-1])] * 2, -1)
            for rows, t in zip(numbers, packed, strict=True)
        )
        results: Tensors = {}
        moved = convert(dict(zip(tensors, stand_ins, strict=True)))
        for name, result in shapes.items():
            rows = take_rows([tensor.packed for tensor in packed], moved[name][..., 0].flatten())
            keeps_rows = moved[name].shape == (*result.shape[:-1], 2)
            if is_transposed or not keeps_rows or result.shape[-1] != rows.cols:
                raise ValueError("its columns move")
            results[name] = wrap(rows, result.shape, packed[0].dtype, **packed[0]._rounding)
    except (ValueError, RuntimeError, KeyError) as error:
        raise ValueError(
            f"transformers rearranges {next(iter(tensors))!r} in a way that would need it to be "
            f"quantized again: {error}."
        ) from error
    return results


@dataclass
class _Step:
    """Tensors that are converted together. Without a converter, it is one that is renamed."""

    target: str
    converter: Any = None
    patterns: dict[str, str | None] = field(default_factory=dict)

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
        return _on_packed_rows(convert, tensors)


def _add(steps: dict[str, _Step], name: str, target: str, pattern: Any, converters: Any) -> _Step:
    converter = next((each for each in converters if pattern in each.source_patterns), None)
    step = steps.setdefault(target, _Step(target, converter))
    if step.patterns and None in (converter, step.converter):
        raise ValueError(f"The checkpoint has two tensors that both become {target!r}.")
    step.patterns[name] = pattern
    return step


def places_of(names: Iterable[str], model: Any, conversions: list[Any]) -> dict[str, str]:
    """Where the tensors of a fewbits folder go. Their names may be an older transformers'."""
    state, prefix, renamings = model.state_dict(), model.base_model_prefix, _split(conversions)[0]
    places = {}
    for name in names:
        tries = (rename_source_key(name, each, [], prefix, state)[0] for each in ([], renamings))
        places[name] = name if name in state else next((n for n in tries if n in state), name)
    return places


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
        renamings, converters = _split(conversions)
        for name in names:
            target, pattern = rename_source_key(name, renamings, converters, prefix, state)
            if target not in state:
                target, pattern = name, None
            _add(self.steps, name, target, pattern, converters)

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
