"""Takes an unquantized and a quantized stream through a block, as GPTAQ and Qronos do.

A layer is fitted to the inputs B that it will really get, and to the outputs that it had with the
unquantized inputs A. So it also makes up for the errors of the layers before it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .blocks import Replay
from .hessians import Hessian, Hessians
from .tracing import Probe, Stage, Tracer
from .watcher import Reader

# Activations are kept from one stage to the next up to this size, and the rest computed again.
KEPT_BYTES = 2 << 30

# While it is entered, the model has the quantized values of the weights that were solved.
Substitute = Callable[[], AbstractContextManager[Any]]


class _Trace(NamedTuple):
    stages: list[Stage]
    outputs: list[Any]
    memo: list[Any] | None


def _shortfall(clean: Tensor, quantized: Tensor) -> Tensor:
    """A row that is off by more than its own length is another token, and teaches nothing."""
    clean = clean.float()
    shortfall = clean - quantized
    is_near = shortfall.norm(dim=1) <= clean.norm(dim=1)
    return shortfall.index_fill_(0, (~is_near).nonzero()[:, 0], 0)


class Streams:
    """For one block. Call ``measure`` and solve for each of ``stages`` in turn, then ``finish``.

    The block None is the rest of the model, such as its output layer.
    """

    def __init__(
        self,
        replays: tuple[Replay, Replay],
        block: nn.Module | None,
        weights: dict[str, Tensor],
        substitute: Substitute,
        see_first_input: Callable[[Reader, Tensor], None],
    ) -> None:
        self._clean, self._quantized = replays
        self._block, self._weights, self._substitute = block, weights, substitute
        self._kept: dict[int, _Trace] = {}
        self._room = KEPT_BYTES
        self.stages = [stage.names for stage in self._trace(0, see_first_input).stages]

    def _trace(self, index: int, see: Callable[[Reader, Tensor], None] = lambda *_: None) -> _Trace:
        if index in self._kept:
            return self._kept[index]
        tracer = Tracer(self._weights, see)
        outputs = self._clean.run(index, self._block, tracer)
        stages = tracer.stages()
        size = tracer.costly_bytes + sum(stage.values.nbytes for stage in stages)
        if size > self._room:
            return _Trace(stages, outputs, None)
        self._room -= size
        return self._kept.setdefault(index, _Trace(stages, outputs, []))

    def _run_quantized(self, index: int, probe: Probe) -> list[Any]:
        @contextmanager
        def watched() -> Iterator[None]:
            with self._substitute(), probe:
                yield

        return self._quantized.run(index, self._block, watched())

    def measure(self, position: int) -> list[Hessian]:
        """BᵀB, and for each weight Bᵀ((A - B)Wᵀ + R), where R is what its residual lacks."""
        names, hessians, amax = self.stages[position], Hessians(), 0.0
        sums: dict[bool, Tensor] = {}  # by whether the shortfall is that of the outputs
        for index in range(len(self._clean)):
            stages, outputs, memo = self._trace(index)
            if not outputs:  # this input goes round the block
                continue
            if [stage.names for stage in stages] != self.stages:
                raise ValueError("A block runs other layers for some inputs.")
            stage = stages[position]
            self._run_quantized(index, probe := Probe(self._weights, stage, memo))
            if probe.rows is None or probe.values is None:
                raise ValueError("A block runs other layers in the quantized model.")
            if probe.values.shape != stage.values.shape:
                raise ValueError("A block gets other tokens in the quantized model.")
            hessians.add(Reader(names[0], 0), probe.rows)
            amax = max(amax, stage.amax)
            left, right = probe.rows.T, _shortfall(stage.values, probe.values)
            if (of_outputs := bool(stage.adds)) in sums:
                sums[of_outputs].addmm_(left, right)
            else:
                sums[of_outputs] = left @ right
        if hessians.first_not_finite():
            raise ValueError("A block's inputs are not finite.")
        shortfalls = {}
        for name in names:
            weight = self._weights[name]
            parts = [s if of_outputs else s @ weight.T.float() for of_outputs, s in sums.items()]
            shortfalls[name] = torch.stack(parts).sum(0).nan_to_num_(0, 0, 0)
        readers = [Reader(name, 0) for name in names]
        return [h._replace(readers=readers, amax=amax, shortfalls=shortfalls) for h in hessians]

    def finish(self) -> None:
        """Moves both streams past the block, whose weights must all be solved."""
        if self._block is None:
            return
        # A weight that is in no stage was solved last, so what was computed with it is stale.
        is_staged = sum(map(len, self.stages)) == len(self._weights)
        for index in range(len(self._clean)):
            _, outputs, memo = self._trace(index)
            self._kept.pop(index, None)
            self._clean.remember(index, self._block, outputs)
            probe = Probe({}, None, memo if is_staged else None)
            self._quantized.remember(index, self._block, self._run_quantized(index, probe))
