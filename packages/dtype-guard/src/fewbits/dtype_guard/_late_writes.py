"""Carries over what a constructor writes to a tensor after a converted copy was registered.

``w = torch.empty(n); self.w = nn.Parameter(w); nn.init.normal_(w)`` works in plain torch, because
both names share memory. A conversion parts them, and would leave ``self.w`` uninitialised.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ._subclass import has_own_dispatch


def _is_held_elsewhere(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()  # this object and the tensor account for two uses
    return torch._C._storage_Use_Count(storage._cdata) > 2


def _same_bits(first: Tensor, second: Tensor) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        return tensor.resolve_conj().flatten().contiguous().view(torch.uint8)

    return first.shape == second.shape and (
        first.numel() == 0 or torch.equal(bits(first), bits(second))
    )


def _is_readable(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_meta or has_own_dispatch(tensor):
        return False
    try:
        tensor.untyped_storage()
    except RuntimeError:  # a stand-in without memory, such as a deferred tensor
        return False
    return True


def values_of(tensor: Tensor) -> Tensor | None:
    """A plain tensor on the same memory, if it has values that can be compared."""
    if torch.nn.parameter.is_lazy(tensor) or not _is_readable(tensor):
        return None
    return tensor.data


@dataclass
class _Pair:
    name: str
    source: Tensor
    registered: Tensor
    # Values, not version counters: those miss writes through .data and NumPy.
    at_registration: Tensor

    def settle(self) -> None:
        before, registered = self.at_registration, values_of(self.registered)
        if registered is None or _same_bits(self.source.to(before), before):
            return
        if not _same_bits(registered.to(before), before):
            raise RuntimeError(
                f"init_on_device_and_dtype: {self.name} is a converted copy of the tensor that was "
                "registered, and both were written to afterwards. "
                "Fill the tensor before registering it, or write only through the module."
            )
        registered.copy_(self.source)


class LateWrites:
    def __init__(self) -> None:
        self._pairs: list[_Pair] = []

    def watch(self, name: str, source: Tensor | None, registered: Tensor) -> None:
        # Sources that nobody can write to any more are let go, so that they do not pile up.
        pairs, self._pairs = self._pairs, []
        for pair in pairs:
            if _is_held_elsewhere(pair.source):
                self._pairs.append(pair)
            else:
                pair.settle()
        values = values_of(registered)
        if source is not None and values is not None and _is_held_elsewhere(source):
            self._pairs.append(_Pair(name, source, registered, values.clone()))

    def settle(self) -> None:
        for pair in self._pairs:
            pair.settle()
