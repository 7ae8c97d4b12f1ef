"""Decides which of a model's parameters are quantized, and to which scheme."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from fewbits.kernels import Scheme

from ._quantize import as_scheme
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
    if nn.parameter.is_lazy(slot.tensor):
        return False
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
    if hasattr(type(tensor), "_eager_class"):  # deferred, and so without an address
        return torch._C._storage_id(tensor), tensor.storage_offset()  # type: ignore[attr-defined]
    return id(tensor)


def warn_of_other_claims(chosen: list[Slot]) -> None:
    """scaling-meta and dtype-guard are known by what they leave on a module."""
    for slot in chosen:
        if hasattr(type(slot.module), "scaling_metas") and hasattr(slot.module, "recipe"):
            warnings.warn(
                f"quantize_model: {slot.name!r} is in a layer that multiplies in FP8, which would "
                "round it again. No such layer runs until you call revert(model).",
                stacklevel=2,
            )
            break
    for slot in chosen:
        if slot.attribute in getattr(vars(slot.module).get("_dtype_guard"), "dtypes", ()):
            warnings.warn(
                f"quantize_model: {slot.name!r} is guarded, which keeps its dtype but does not "
                f"stop it from being quantized. To keep its values, pass skip=[{slot.name!r}].",
                stacklevel=2,
            )


def _matches(slots: list[Slot], patterns: Iterable[str], argument: str) -> dict[str, set[str]]:
    """The names that each pattern matches."""
    runs = {slot.name: _dotted_runs(slot.name) for slot in slots}
    known = {run for name in runs for run in runs[name]}
    names = {}
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"quantize_model: {argument} takes names or globs, not {pattern!r}.")
        matched = {run for run in known if run == pattern or fnmatchcase(run, pattern)}
        if not matched:
            near = difflib.get_close_matches(pattern, sorted(known))
            raise ValueError(
                f"quantize_model: the {argument} pattern {pattern!r} matches no parameter."
                + (f" Near matches: {', '.join(near)}." if near else "")
            )
        names[pattern] = {name for name in runs if not matched.isdisjoint(runs[name])}
    return names


class Selection:
    """Without ``schemes``, it takes every linear weight but the head and those skipped."""

    def __init__(
        self,
        model: nn.Module,
        slots: list[Slot],
        skip: str | Iterable[str],
        schemes: Mapping[str, str | Scheme | None] | None = None,
    ) -> None:
        self._heads = _output_heads(model)
        self._sharers: dict[object, list[Slot]] = {}
        for slot in slots:
            self._sharers.setdefault(_memory_of(slot), []).append(slot)
        skipped = _matches(slots, [skip] if isinstance(skip, str) else skip, "skip")
        self._skipped = {name: pattern for pattern in skipped for name in skipped[pattern]}
        self._schemes = {
            pattern: None if scheme is None else as_scheme(scheme)
            for pattern, scheme in (schemes or {}).items()
        }
        self._deciding: dict[str, str] = {}
        for pattern, names in _matches(slots, self._schemes, "scheme").items():
            self._apply(pattern, names)

    def reason_to_leave(self, group: list[Slot]) -> str | None:
        """Why these tied slots keep their tensor, or None if it is to be quantized."""
        for slot in group + self._sharers[_memory_of(group[0])]:
            if reason := self._reason(slot):
                return reason if slot is group[0] else f"tied to {slot.name} ({reason})"
        return None

    def mapped_scheme(self, group: list[Slot]) -> Scheme | None:
        pattern = self._deciding.get(group[0].name)
        return None if pattern is None else self._schemes[pattern]

    def _apply(self, pattern: str, names: set[str]) -> None:
        """Gives the pattern the weights that it matches and that no earlier one has."""
        groups = [g for g in self._sharers.values() if any(slot.name in names for slot in g)]
        vocabulary = [group for group in groups if any(map(self._vocabulary_role, group))]
        linear = [group for group in groups if all(map(self._is_inner_linear, group))]
        # A broad pattern such as "*" must not take embeddings and heads unasked.
        wanted = [slot.name for group in linear or vocabulary for slot in group]
        earlier = {self._deciding.setdefault(name, pattern): name for name in wanted}
        if earlier and all(self._schemes[other] != self._schemes[pattern] for other in earlier):
            other, name = earlier.popitem()
            raise ValueError(
                f"quantize_model: the scheme pattern {pattern!r} has no effect, because {other!r} "
                f"comes first and takes {name!r} or a weight tied to it. Put narrow patterns "
                "first, and give tied weights one scheme."
            )

    def _vocabulary_role(self, slot: Slot) -> str | None:
        if isinstance(slot.module, _EMBEDDINGS):
            return "embedding"
        return "output head" if slot.module in self._heads else None

    def _is_inner_linear(self, slot: Slot) -> bool:
        return not self._vocabulary_role(slot) and _is_linear_weight(slot)

    def _reason(self, slot: Slot) -> str | None:
        tensor, module, pattern = slot.tensor, slot.module, self._deciding.get(slot.name)
        if slot.name in self._skipped:
            return f"matches skip pattern {self._skipped[slot.name]!r}"
        if isinstance(tensor, QuantizedTensor):
            return f"already quantized to {tensor.scheme}"
        if pattern is None and (role := self._vocabulary_role(slot)):
            return role
        if pattern is not None and self._schemes[pattern] is None:
            return f"the scheme pattern {pattern!r} maps to None"
        # A deferred tensor names the class that it stands for. Loading replaces a meta one.
        own = nn.Parameter if tensor.is_meta else type(tensor)
        if (kind := getattr(type(tensor), "_eager_class", own)) is not nn.Parameter:
            return f"a {kind.__name__}, not a plain parameter"
        if isinstance(module, nn.Embedding) and slot.attribute == "weight":
            if module.max_norm is not None:
                return "an embedding with max_norm, whose lookup writes to the weight"
        elif not _is_linear_weight(slot):
            return f"not a linear weight ({type(module).__name__})"
        if self._schemes and pattern is None:
            return "matches no scheme pattern"
        return None if tensor.numel() else "empty"
