"""Decides which of a model's parameters are quantized."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from ._slots import Slot
from ._tensor import QuantizedTensor

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_HEADS_AT_ANY_DEPTH = ("lm_head", "embed_out")
_HEADS_AT_THE_TOP = ("head", "classifier", "score", "qa_outputs")


def _is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer whose weight is [in, out]."""
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__) and hasattr(module, "nf")


def stores_inputs_first(slot: Slot) -> bool:
    """Whether the summed dimension is the second-to-last, which the blocks then follow."""
    module = slot.module
    up, down = (module._parameters.get(name) for name in ("gate_up_proj", "down_proj"))
    if up is not None and down is not None and up.ndim == down.ndim == 3:
        return up.shape[1] == down.shape[2]  # [hidden, 2 * inner] and [inner, hidden]
    return _is_conv1d(module) or getattr(module, "is_transposed", False) is True


def _is_linear_weight(slot: Slot) -> bool:
    module, shape = slot.module, slot.tensor.shape
    if len(shape) == 3:
        names = f"{slot.name} {type(module).__name__}".lower()
        is_conv = isinstance(module, nn.modules.conv._ConvNd | ParametrizationList)
        return ("expert" in names or "moe" in names) and min(shape) > 1 and not is_conv
    if isinstance(module, nn.MultiheadAttention):
        return slot.attribute.endswith("proj_weight")
    is_linear = isinstance(module, nn.Linear) or _is_conv1d(module)
    return is_linear and slot.attribute == "weight" and len(shape) == 2


def _dotted_runs(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[i:j]) for i in range(len(parts)) for j in range(i + 1, len(parts) + 1)]


def _output_heads(model: nn.Module) -> set[nn.Module]:
    at_the_top: tuple[str, ...] = _HEADS_AT_THE_TOP
    if any(isinstance(module, _EMBEDDINGS) for module in model.modules()):
        at_the_top += ("output",)
    heads: list[object] = []
    for name, module in model.named_modules(remove_duplicate=False):
        if name in at_the_top or name.rpartition(".")[2] in _HEADS_AT_ANY_DEPTH:
            heads.append(module)
        if hasattr(type(module), "get_output_embeddings"):
            heads.append(module.get_output_embeddings())
            heads += [module._modules.get(child) for child in _HEADS_AT_THE_TOP]
    return {part for head in heads if isinstance(head, nn.Module) for part in head.modules()}


def _memory_of(slot: Slot) -> object:
    """Equal for parameters that are tied, also through ``.data``."""
    tensor = slot.tensor
    if type(tensor) is nn.Parameter and tensor.layout == torch.strided and tensor.data_ptr():
        return tensor.device, tensor.data_ptr()
    return id(tensor)


class Selection:
    def __init__(self, model: nn.Module, slots: list[Slot], skip: str | Iterable[str]) -> None:
        self._heads = _output_heads(model)
        self._sharers: dict[object, list[Slot]] = {}
        for slot in slots:
            self._sharers.setdefault(_memory_of(slot), []).append(slot)
        self._skipped: dict[str, str] = {}
        runs = {slot.name: _dotted_runs(slot.name) for slot in slots}
        known = {run for name in runs for run in runs[name]}
        for pattern in [skip] if isinstance(skip, str) else skip:
            if not isinstance(pattern, str):
                raise TypeError(f"quantize_model: skip takes names or globs, not {pattern!r}.")
            matched = {run for run in known if run == pattern or fnmatchcase(run, pattern)}
            if not matched:
                near = difflib.get_close_matches(pattern, sorted(known))
                raise ValueError(
                    f"quantize_model: the skip pattern {pattern!r} matches no parameter."
                    + (f" Near matches: {', '.join(near)}." if near else "")
                )
            self._skipped |= {name: pattern for name in runs if not matched.isdisjoint(runs[name])}

    def reason_to_leave(self, group: list[Slot]) -> str | None:
        """Why these tied slots keep their tensor, or None if it is to be quantized."""
        for slot in group + self._sharers[_memory_of(group[0])]:
            if reason := self._reason(slot):
                return reason if slot is group[0] else f"tied to {slot.name} ({reason})"
        return None

    def _reason(self, slot: Slot) -> str | None:
        tensor = slot.tensor
        if slot.name in self._skipped:
            return f"matches skip pattern {self._skipped[slot.name]!r}"
        if isinstance(tensor, QuantizedTensor):
            return f"already quantized to {tensor.scheme}"
        if isinstance(slot.module, _EMBEDDINGS):
            return "embedding"
        if slot.module in self._heads:
            return "output head"
        if type(tensor) is not nn.Parameter and not tensor.is_meta:  # which is an error later
            return f"a {type(tensor).__name__}, not a plain parameter"
        if not _is_linear_weight(slot):
            return f"not a linear weight ({type(slot.module).__name__})"
        return None if tensor.numel() else "empty"
