"""Carries over what a constructor writes to a tensor after a converted copy was registered.

``w = torch.empty(n); self.w = nn.Parameter(w); nn.init.normal_(w)`` works in plain torch, because
both names share memory. A cast ends the sharing, and would leave ``self.w`` uninitialised.
"""

from __future__ import annotations

from collections import deque

import torch
from torch import Tensor, nn

from ._internals import is_storage_shared, version_of
from ._subclass import has_own_dispatch, restore_class

_CHECKS_PER_CALL = 16


def _same_bits(first: Tensor, second: Tensor) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        return tensor.resolve_conj().flatten().contiguous().view(torch.uint8)

    return first.shape == second.shape and (
        first.numel() == 0 or torch.equal(bits(first), bits(second))
    )


def _has_memory(tensor: Tensor) -> bool:
    """False for a stand-in whose values are computed later, as in deferred construction."""
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def source_of(tensor: Tensor) -> Tensor | None:
    """An alias that sees what is written to the tensor's present memory, where that is possible."""
    if nn.parameter.is_lazy(tensor) or has_own_dispatch(tensor) or tensor.layout != torch.strided:
        return None
    return None if tensor.is_meta and _has_memory(tensor) else tensor.detach()


class _Pair:
    """A tensor and its registered copy. Compares values, as counters miss .data and NumPy."""

    def __init__(self, name: str, source: Tensor, registered: Tensor) -> None:
        self.name, self.source, self.registered = name, source, registered
        self._remember()

    def _remember(self) -> None:
        self._values = self.registered.data.clone()

    def _was_written(self, tensor: Tensor) -> bool:
        return not tensor.is_meta and not _same_bits(tensor.data.to(self._values), self._values)

    def settle(self) -> None:
        if not self._was_written(self.source):
            return
        if self._was_written(self.registered):
            raise RuntimeError(
                f"init_on_device_and_dtype: {self.name} is a converted copy of the tensor that was "
                "registered, and both were written to afterwards. "
                "Fill the tensor before registering it, or write only through the module."
            )
        self.registered.data.copy_(self.source)


class _DeferredPair(_Pair):
    """Finds writes by version counters, because reading the values would compute them."""

    def _remember(self) -> None:
        if isinstance(parameter := self.registered, nn.Parameter):
            # A parameter converted in place still shares its source's counter; .data has a new one.
            kind, attributes = type(parameter), dict(vars(parameter))
            torch.utils.swap_tensors(
                parameter, nn.Parameter(parameter.data, parameter.requires_grad)
            )
            restore_class(parameter, kind, attributes)
        self._versions = {id(t): version_of(t) for t in (self.source, self.registered)}

    def _was_written(self, tensor: Tensor) -> bool:
        return bool(version_of(tensor) != self._versions[id(tensor)])


class LateWrites:
    def __init__(self) -> None:
        self._pairs: deque[_Pair] = deque()
        self._deferred_pairs: list[_Pair] = []

    def watch(self, name: str, source: Tensor | None, registered: Tensor) -> None:
        # Sources that nobody can write to any more are released, to free their memory.
        # Only the oldest few are checked, to stay linear when a constructor keeps them all.
        for _ in range(min(len(self._pairs), _CHECKS_PER_CALL)):
            pair = self._pairs.popleft()
            if is_storage_shared(pair.source):
                self._pairs.append(pair)
            else:
                pair.settle()
        if source is None:
            return
        if _has_memory(source) and _has_memory(registered):
            if not registered.is_meta and is_storage_shared(source):
                self._pairs.append(_Pair(name, source, registered))
        elif not (source.is_inference() or registered.is_inference()):  # which have no counters
            self._deferred_pairs.append(_DeferredPair(name, source, registered))

    def settle(self) -> None:
        for pair in *self._pairs, *self._deferred_pairs:
            pair.settle()
