"""What ``from_pretrained`` does between a checkpoint and a model, by transformers' own rules.

It imports transformers, so it is imported only for a model of that library.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    build_glob_alternation,
    dot_natural_key,
    rename_source_key,
)

from .._graph.placeholders import cell_of
from .._internals import drop_ignorable_keys, dtype_plan_of
from .checkpoint import DTYPES, FLOATS, Checkpoint, Entry, have_same_bits
from .discovery import cells_of, is_dtensor

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@contextlib.contextmanager
def as_pretrained(model: Any, checkpoint: Checkpoint) -> Iterator[Checkpoint]:
    """Gives the checkpoint the model's names, and the model the checkpoint's ties and dtypes.

    On an error, the model is as it was.
    """
    state = model.state_dict(keep_vars=True)
    if not checkpoint.has_config and checkpoint.entries.keys() <= state.keys():
        yield checkpoint  # a state dict, which needs no conversion and may not survive one
        return
    entries = _converted(model, checkpoint.entries, state)
    missing, unused = state.keys() - entries.keys(), entries.keys() - state.keys()
    notable = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unused))
    drop_ignorable_keys(model, notable)
    for name in unused - notable.unexpected_keys:
        del entries[name]
    with contextlib.ExitStack() as undo:
        untied = _untie(model, entries, undo)
        narrow = _widen(model, entries, undo)
        notes = {
            "Untied, because their values differ in the checkpoint": untied,
            "Rounded, since they are sharded already; transformers keeps them in float32": narrow,
        }
        yield Checkpoint(entries, True, missing - notable.missing_keys, notes)
        undo.pop_all()


def _conversions(model: Any) -> list[Any]:
    """transformers looks them up by class, and would take FSDP's subclasses for custom code."""
    with contextlib.ExitStack() as restore:
        for module in model.modules():
            kind = type(module)
            if kind.__module__.startswith("torch.") and isinstance(module, PreTrainedModel):
                restore.callback(setattr, module, "__class__", kind)
                module.__class__ = kind.__bases__[-1]
        return list(get_model_conversion_mapping(model))


def _converted(model: Any, stored: dict[str, Entry], state: dict[str, Any]) -> dict[str, Entry]:
    """A tensor that has no place in the model keeps its name."""
    conversions, prefix = _conversions(model), model.base_model_prefix
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    found: list[tuple[str, Entry]] = []
    groups: dict[str, _Group] = {}
    for name in sorted(stored, key=dot_natural_key):  # which is the order of a stack's experts
        target, pattern = rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, pattern = rename_source_key(name, [], [], prefix, state)
        if target not in state or pattern is None:
            found.append((target if target in state else name, stored[name]))
        else:
            group = groups.setdefault(target, _Group(model, target, converter_of[pattern]))
            group.sources.append((pattern, stored[name]))
    entries: dict[str, Entry] = {}
    for target, entry in found + [pair for group in groups.values() for pair in group.entries()]:
        first = entries.setdefault(target, entry)
        if first is not entry and not have_same_bits(first, entry):
            raise ValueError(
                f"materialize_module: {first.name!r} and {entry.name!r} in '{entry.path}' both "
                f"become {target!r}, but differ. Remove one of them."
            )
    return entries


class _Group:
    """Stored tensors that are converted together, such as a layer's experts."""

    def __init__(self, model: Any, target: str, converter: Any) -> None:
        self._model, self._target, self._converter = model, target, converter
        self.sources: list[tuple[str, Entry]] = []  # each with the pattern that it matched
        self._unread: dict[str, Tensor] = {}

    def entries(self) -> list[tuple[str, Entry]]:
        """Learns the results' names and shapes from a run on meta tensors."""
        path, firsts = self.sources[0][1].path, dict(reversed(self.sources))
        for pattern, entry in self.sources:  # stacking would promote codes to numbers
            first = firsts[pattern]
            if entry.dtype != first.dtype and not FLOATS.keys() >= {entry.dtype, first.dtype}:
                raise ValueError(
                    f"materialize_module: {entry.name!r} is {entry.dtype} in '{entry.path}', so it "
                    f"cannot be merged with {first.name!r}, which is {first.dtype}."
                )
        return [
            (name, Entry(name, path, tuple(meta.shape), _DTYPE_NAMES[meta.dtype], read))
            for name, meta in self._run(_on_meta).items()
            for read in [functools.partial(self._read, name)]
        ]

    def _read(self, name: str) -> Tensor:
        if name not in self._unread:
            self._unread = self._run(lambda entry: entry.read())
        return self._unread.pop(name).contiguous()

    def _run(self, read: Callable[[Entry], Tensor]) -> dict[str, Tensor]:
        converter, model = copy.deepcopy(self._converter), self._model
        for pattern, entry in self.sources:
            converter.add_tensor(self._target, entry.name, pattern, read(entry))
        try:
            results = converter.convert(self._target, model=model, config=model.config)
        except (RuntimeError, ValueError, LookupError) as error:
            first = self.sources[0][1]
            raise ValueError(
                f"materialize_module: cannot make {self._target!r} from {len(self.sources)} "
                f"tensors such as {first.name!r} in '{first.path}'. One may be missing, or have "
                f"another shape: {error}"
            ) from error
        return {name: it[0] if isinstance(it, list) else it for name, it in results.items()}


def _on_meta(entry: Entry) -> Tensor:
    return torch.empty(entry.shape, dtype=DTYPES.get(entry.dtype, torch.uint8), device="meta")


def _untie(model: Any, entries: dict[str, Entry], undo: contextlib.ExitStack) -> list[str]:
    """Some configurations, such as T5's, tie weights that their checkpoints keep apart."""
    untied = []
    ties = getattr(model, "all_tied_weights_keys", {})
    for name, source in list(ties.items()):
        if name not in entries or source not in entries:
            continue
        tensor = model.get_parameter_or_buffer(name)
        if tensor is not model.get_parameter_or_buffer(source) or cell_of(tensor) is None:
            continue
        if have_same_bits(entries[name], entries[source]):
            del entries[name]  # or the two would be compared again
            continue
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        undo.callback(setattr, owner, attribute, tensor)
        undo.callback(ties.update, {name: ties.pop(name)})
        setattr(owner, attribute, copy.deepcopy(tensor))
        untied.append(name)
    return untied


def _widen(model: Any, entries: dict[str, Entry], undo: contextlib.ExitStack) -> list[str]:
    """``from_config`` ignores ``_keep_in_fp32_modules``. Returns those that must stay narrow."""
    dtype, sharded = model.config.dtype, []
    if not (plan := dtype_plan_of(model, dtype)):
        return []
    kept_wide = build_glob_alternation(list(plan))[0]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if (
            name in entries
            and kept_wide.search(name)
            and cells_of(tensor)
            and tensor.dtype == dtype
        ):
            if is_dtensor(tensor):
                sharded.append(name)
            else:
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = tensor.data.float()
    return sharded
