"""ParallelParameter: a parameter that says how it is tied and sharded across ranks."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from ._invariant import DTypeInvariantTensor
from ._slots import check_module
from ._subclass import StoredSubclass, has_own_dispatch


@dataclass(frozen=True)
class TiedInfo:
    name: str  # relative to root_module
    root_module: nn.Module
    global_ranks: tuple[int, ...]
    reduce_op: Any  # a torch.distributed.ReduceOp, or None if gradients are not reduced

    def get_full_name_from_model(self, model: nn.Module) -> str:
        prefixes = {id(part): f"{path}." if path else "" for path, part in model.named_modules()}
        return self.get_full_name_from_module_id_to_prefix(prefixes)

    def get_full_name_from_module_id_to_prefix(self, module_id_to_prefix: Mapping[int, str]) -> str:
        if id(self.root_module) not in module_id_to_prefix:
            raise KeyError(f"The root module of the tie {self.name!r} is not part of this model.")
        return module_id_to_prefix[id(self.root_module)] + self.name


@dataclass(frozen=True)
class ShardedInfo:
    global_ranks: tuple[int, ...]
    local_global_slices_pairs: tuple[Any, ...]
    unsharded_shape: tuple[int, ...]

    def is_tp_sharded(self, parallel_context: Any) -> bool:
        """Whether each rank of ``parallel_context.tp_pg`` holds a shard, as a lone rank does."""
        return self._spans(parallel_context.tp_pg)

    def is_expert_sharded(self, parallel_context: Any) -> bool:
        return self._spans(parallel_context.ep_pg)

    def is_dp_sharded(self, parallel_context: Any) -> bool:
        return self._spans(parallel_context.dp_pg)

    def _spans(self, group: Any) -> bool:
        return set(self.global_ranks).issuperset(torch.distributed.get_process_group_ranks(group))


def _whole_numbers(values: Iterable[int], what: str) -> tuple[int, ...]:
    try:
        numbers = tuple(operator.index(value) for value in values)
    except TypeError:
        raise TypeError(f"{what} must be a sequence of integers, not {values!r}.") from None
    if any(number < 0 for number in numbers):
        raise ValueError(f"{what} cannot be negative, but is {numbers}.")
    return numbers


class ParallelParameter(StoredSubclass, nn.Parameter):
    """A parameter with tied and sharded metadata. Shares ``tensor``'s memory.

    Made from another ``ParallelParameter``, it starts with a copy of that one's metadata. Made
    from a ``DTypeInvariantTensor``, it is invariant too. Each mark can be set once.
    """

    METADATA_ATTRIBUTE_NAME = "__nanotron_metadata__"
    NANOTRON_PARAMETER_METADATA_ATTRIBUTE_NAME = METADATA_ATTRIBUTE_NAME

    def __new__(cls, tensor: Tensor, requires_grad: bool = True) -> ParallelParameter:
        if not isinstance(tensor, Tensor) or has_own_dispatch(tensor):
            raise TypeError(f"{cls.__name__} wraps a plain tensor, not {type(tensor).__name__}.")
        kind = cls
        if isinstance(tensor, DTypeInvariantTensor) and not issubclass(cls, DTypeInvariantTensor):
            if cls is not ParallelParameter:
                raise TypeError(
                    f"A {cls.__name__} would let this DTypeInvariantTensor be cast. "
                    "Derive the class from both, or protect it with guard(module, name)."
                )
            kind = InvariantParallelParameter
        self = cast(ParallelParameter, nn.Parameter(Tensor.detach(tensor), requires_grad))
        self.__class__ = kind
        metadata = getattr(tensor, cls.METADATA_ATTRIBUTE_NAME, {})
        setattr(self, cls.METADATA_ATTRIBUTE_NAME, dict(metadata))
        return self

    @property
    def _marks(self) -> dict[str, Any]:
        marks: dict[str, Any] = getattr(self, self.METADATA_ATTRIBUTE_NAME)
        return marks

    def _mark(self, key: str, info: object) -> None:
        if key in self._marks:
            raise ValueError(f"mark_as_{key}: this parameter is already marked as {key}.")
        self._marks[key] = info

    def _info(self, key: str) -> Any:
        if key not in self._marks:
            raise KeyError(f"get_{key}_info: this parameter is not {key}. Check is_{key} first.")
        return self._marks[key]

    @property
    def is_tied(self) -> bool:
        return "tied" in self._marks

    @property
    def is_sharded(self) -> bool:
        return "sharded" in self._marks

    def mark_as_tied(
        self, name: str, global_ranks: Iterable[int], reduce_op: Any, root_module: nn.Module
    ) -> None:
        """Records that ``global_ranks`` hold copies, known as ``name`` within ``root_module``."""
        if not isinstance(name, str) or not isinstance(root_module, nn.Module):
            raise TypeError(
                "mark_as_tied: name must be a str and root_module an nn.Module, not "
                f"{type(name).__name__} and {type(root_module).__name__}."
            )
        ranks = _whole_numbers(global_ranks, "mark_as_tied: global_ranks")
        self._mark("tied", TiedInfo(name, root_module, ranks, reduce_op))

    def mark_as_sharded(
        self,
        global_ranks: Iterable[int],
        local_global_slices_pairs: Iterable[Any],
        unsharded_shape: Iterable[int],
    ) -> None:
        """Records that this is part of a larger tensor. The pairs are kept as they are given."""
        ranks = _whole_numbers(global_ranks, "mark_as_sharded: global_ranks")
        shape = _whole_numbers(unsharded_shape, "mark_as_sharded: unsharded_shape")
        self._mark("sharded", ShardedInfo(ranks, tuple(local_global_slices_pairs), shape))

    def get_tied_info(self) -> TiedInfo:
        info: TiedInfo = self._info("tied")
        return info

    def get_sharded_info(self) -> ShardedInfo:
        info: ShardedInfo = self._info("sharded")
        return info


class InvariantParallelParameter(ParallelParameter, DTypeInvariantTensor):
    """What ``ParallelParameter(DTypeInvariantTensor(t))`` makes."""


NanotronParameter = ParallelParameter


def sanity_check(root_module: nn.Module) -> None:
    """Raises ValueError unless every parameter is a ``ParallelParameter``."""
    check_module(root_module, "sanity_check")
    for name, parameter in root_module.named_parameters():
        if not isinstance(parameter, ParallelParameter):
            raise ValueError(
                f"sanity_check: every parameter must be a NanotronParameter, but {name} is a "
                f"{type(parameter).__name__}. Wrap it: NanotronParameter(parameter)."
            )


torch.serialization.add_safe_globals([ParallelParameter, InvariantParallelParameter])
