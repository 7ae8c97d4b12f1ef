"""Decides which of a model's parameters are quantized, and to which scheme."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from fewbits.kernels import Scheme
from fewbits.kernels._shared.patterns import NameIndex
from fewbits.kernels._shared.protocol import declared

from .._internals import own_parameters, storage_id
from .._slots import Slot
from .._tensor.quantize import as_scheme
from .._tensor.quantized import QuantizedTensor
from .roles import OUTPUT_LAYER, RANKS, ROUTER, roles_of


def _is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer whose weight is [in, out]."""
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__) and hasattr(module, "nf")


def stores_inputs_first(slot: Slot) -> bool:
    """Whether the weight is [..., in, out]. Blocks always run along the input dimension."""
    module = slot.module
    up, down = (own_parameters(module).get(name) for name in ("gate_up_proj", "down_proj"))
    if up is not None and down is not None and up.ndim == down.ndim == 3:
        return up.shape[1] == down.shape[2]  # [hidden, 2 * inner] and [inner, hidden]
    return _is_conv1d(module) or getattr(module, "is_transposed", False) is True


def is_linear_weight(slot: Slot) -> bool:
    if nn.parameter.is_lazy(slot.tensor):
        return False
    module, shape = slot.module, slot.tensor.shape
    if len(shape) == 3:
        names = f"{slot.name} {type(module).__name__}".lower()
        is_conv = isinstance(module, nn.Conv1d | nn.ConvTranspose1d | ParametrizationList)
        return ("expert" in names or "moe" in names) and min(shape) > 1 and not is_conv
    if isinstance(module, nn.MultiheadAttention):
        return slot.attribute.endswith("proj_weight")
    is_linear = isinstance(module, nn.Linear) or _is_conv1d(module)
    return is_linear and slot.attribute == "weight" and len(shape) == 2


def _memory_of(slot: Slot) -> object:
    """Equal for parameters that are tied, also through ``.data``."""
    tensor = slot.tensor
    if type(tensor) is nn.Parameter and tensor.layout == torch.strided and tensor.data_ptr():
        return tensor.device, tensor.data_ptr()
    if declared(tensor, "stands_for"):  # deferred, and so without an address
        return storage_id(tensor), tensor.storage_offset()
    return id(tensor)


def warn_of_other_claims(chosen: list[Slot]) -> None:
    """Warns of weights that scaling-meta has converted or dtype-guard has guarded."""
    for slot in chosen:
        if declared(slot.module, "fp8"):
            warnings.warn(
                f"quantize_model: {slot.name!r} is in a layer that multiplies in FP8, which would "
                "round it again. No such layer runs until you call revert(model).",
                stacklevel=2,
            )
            break
    for slot in chosen:
        if slot.attribute in declared(slot.module, "guarded", ()):
            warnings.warn(
                f"quantize_model: {slot.name!r} is guarded, which keeps its dtype but does not "
                f"stop it from being quantized. To keep its values, pass skip=[{slot.name!r}].",
                stacklevel=2,
            )


class Selection:
    """Without ``schemes``, it takes every linear weight that has no role and is not skipped."""

    def __init__(
        self,
        model: nn.Module,
        slots: list[Slot],
        skip: str | Iterable[str],
        schemes: Mapping[str, str | Scheme | None] | None = None,
    ) -> None:
        self.roles = roles_of(model)
        self._sharers: dict[object, list[Slot]] = {}
        for slot in slots:
            self._sharers.setdefault(_memory_of(slot), []).append(slot)
        index = NameIndex(slot.name for slot in slots)
        matching = functools.partial(index.require, operation="quantize_model", things="parameter")
        skip = [skip] if isinstance(skip, str) else skip
        self._skipped = {name: each for each in skip for name in matching(each, argument="skip")}
        self._schemes = {
            pattern: None if scheme is None else as_scheme(scheme)
            for pattern, scheme in (schemes or {}).items()
        }
        self._deciding: dict[str, str] = {}
        memory = {slot.name: key for key, group in self._sharers.items() for slot in group}
        for pattern in self._schemes:
            keys = dict.fromkeys(memory[name] for name in matching(pattern, argument="scheme"))
            self._apply(pattern, [self._sharers[key] for key in keys])

    def reason_to_leave(self, group: list[Slot]) -> str | None:
        """Why these tied slots keep their tensor, or None if it is to be quantized."""
        for slot in group + self._sharers[_memory_of(group[0])]:
            if reason := self._reason(slot):
                return reason if slot is group[0] else f"tied to {slot.name} ({reason})"
        return None

    def mapped_scheme(self, group: list[Slot]) -> Scheme | None:
        pattern = self._deciding.get(group[0].name)
        return None if pattern is None else self._schemes[pattern]

    def _apply(self, pattern: str, groups: list[list[Slot]]) -> None:
        """Assigns the pattern to each weight that it matches, unless an earlier pattern did."""
        ranked = [(rank, group) for group in groups if (rank := self._rank(group)) is not None]
        # A broad pattern such as "*" must not take routers, towers or embeddings unasked.
        lowest = min((rank for rank, _ in ranked), default=None)
        wanted = [slot.name for rank, group in ranked if rank == lowest for slot in group]
        earlier = {self._deciding.setdefault(name, pattern): name for name in wanted}
        if earlier and all(self._schemes[other] != self._schemes[pattern] for other in earlier):
            other, name = earlier.popitem()
            raise ValueError(
                f"quantize_model: the scheme pattern {pattern!r} has no effect, because {other!r} "
                f"comes first and takes {name!r} or a weight tied to it. Put narrow patterns "
                "first, and give tied weights one scheme."
            )

    def _is_quantizable(self, slot: Slot) -> bool:
        # Most of transformers' routers hold a bare weight, and call F.linear on it.
        is_table = isinstance(slot.module, nn.Embedding) or self.roles.get(slot.module) == ROUTER
        return is_linear_weight(slot) or (
            is_table and slot.attribute == "weight" and slot.tensor.ndim == 2
        )

    def _rank(self, group: list[Slot]) -> int | None:
        """None for weights that no pattern can select."""
        rank = max(RANKS[self.roles.get(slot.module)] for slot in group)
        return (
            rank if rank == RANKS[OUTPUT_LAYER] or all(map(self._is_quantizable, group)) else None
        )

    def _reason(self, slot: Slot) -> str | None:
        tensor, module, pattern = slot.tensor, slot.module, self._deciding.get(slot.name)
        if slot.name in self._skipped:
            return f"matches skip pattern {self._skipped[slot.name]!r}"
        if isinstance(tensor, QuantizedTensor):
            return f"already quantized to {tensor.scheme}"
        if pattern is None and (role := self.roles.get(module)):
            return role
        if pattern is not None and self._schemes[pattern] is None:
            return f"the scheme pattern {pattern!r} maps to None"
        # A deferred tensor names the class that it stands for. Loading replaces a meta one.
        own = nn.Parameter if tensor.is_meta else type(tensor)
        if (kind := declared(tensor, "stands_for", own)) is not nn.Parameter:
            return f"a {kind.__name__}, not a plain parameter"
        if not self._is_quantizable(slot):
            return f"not a linear weight ({type(module).__name__})"
        if isinstance(module, nn.Embedding) and module.max_norm is not None:
            return "an embedding with max_norm, whose lookup writes to the weight"
        if self._schemes and pattern is None:
            return "matches no scheme pattern"
        return None if tensor.numel() else "empty"
