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
from .coupling import probe_gradients
from .hessians import Hessian, Hessians
from .matmul import add_product, product
from .tracing import Probe, Stage, Tracer
from .watcher import Reader

# Activations are kept from one stage to the next up to this size, and the rest computed again.
KEPT_BYTES = 4 << 30
# Activations up to this many times the median token's are ordinary.
_ORDINARY = 2
_SAMPLED_OUTPUTS, _FEW_STRAYS = 32, 0.02

# While it is entered, the model has the quantized values of the weights that were solved.
Substitute = Callable[[], AbstractContextManager[Any]]


class _Trace(NamedTuple):
    stages: list[Stage]
    outputs: list[Any]
    memo: list[Any] | None


def _strays(clean: Tensor, quantized: Tensor) -> Tensor:
    """Rows that are off by more than their own length are other tokens, and teach nothing.

    If they are few, nothing was reordered: those are tokens whose massive activations just ended.
    """
    is_near = (clean - quantized).norm(dim=1) <= clean.norm(dim=1, dtype=torch.float32)
    far: Tensor = (~is_near).nonzero()[:, 0]
    return far if len(far) > _FEW_STRAYS * len(clean) else far[:0]


def _wanted_outputs(total: Tensor, rest: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """What the weight should make of the rows, so that with ``rest`` that comes to ``total``."""
    some = slice(None, None, max(len(weight) // _SAMPLED_OUTPUTS, 1))
    strays = _strays(total[:, some], rest[:, some] + rows @ weight[some].T)
    return (total.float() - rest).index_copy_(0, strays, rows[strays] @ weight.T)


def _excess(*matrices: Tensor) -> Tensor:
    """How many times each token's activations exceed the ordinary ones, and at least 1."""
    norms = torch.stack([each.norm(dim=1, dtype=torch.float32) for each in matrices])
    ratios = norms / (_ORDINARY * norms.median(1, keepdim=True).values)
    return ratios.nan_to_num_(1, 1).amax(0).clamp_(min=1)[:, None]


def _emphasis(stages: list[Stage], stage: Stage, rows: Tensor) -> Tensor | float:
    """A factor for each row. Some tokens, such as a text's first, have massive activations.

    They would outweigh all others in a layer that adds to the residual stream. To one that reads
    it through a norm they look ordinary, although attention rests on them.
    """
    if stage.adds:
        return _excess(rows, stage.values).pow_(-0.65)
    totals = [each.values for each in stages if each.adds and len(each.values) == len(rows)]
    return _excess(*totals).sqrt_().clamp_(max=4) if totals else 1.0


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
        weights = {name: self._weights[name].float() for name in names}
        products: Tensor | None = None
        adds = 0
        for index in range(len(self._clean)):
            stages, outputs, memo = self._trace(index)
            if not outputs:  # this input goes round the block
                continue
            stage = stages[position] if [s.names for s in stages] == self.stages else None
            if stage is None or (products is not None and stage.adds != adds):
                raise ValueError("A block runs other layers for some inputs.")
            self._run_quantized(index, probe := Probe(self._weights, stage, memo))
            if probe.rows is None or probe.values is None:
                raise ValueError("A block runs other layers in the quantized model.")
            if probe.values.shape != stage.values.shape:
                raise ValueError("A block gets other tokens in the quantized model.")
            rows, adds, amax = probe.rows, stage.adds, max(amax, stage.amax)
            if adds:
                wanted = _wanted_outputs(stage.values, probe.values, rows, weights[names[0]])
            else:
                wanted = (stage.values - rows).index_fill_(0, _strays(stage.values, rows), 0)
            emphasis = _emphasis(stages, stage, rows)
            hessians.add(Reader(names[0], 0), rows.mul_(emphasis))
            if products is None:
                products = rows.new_zeros(rows.shape[1], wanted.shape[1])
            add_product(products, rows.T, wanted.mul_(emphasis))
        if products is None:
            return []
        if hessians.first_not_finite():
            raise ValueError("A block's inputs are not finite.")
        (hessian,) = hessians
        shortfalls = {}
        for name, w in weights.items():
            lack = products - product(hessian.matrix, w.T) if adds else product(products, w.T)
            shortfalls[name] = lack.nan_to_num_(0, 0, 0)
        # Only attention gains enough to pay for a backward pass. It comes first, and its rows are
        # few enough for a matrix of all their pairs.
        is_narrow = sum(map(len, weights.values())) <= 4 * len(hessian.matrix)
        if is_narrow and not position and self._block is not None and len(self.stages) > 1:
            hessian = hessian._replace(gradients=self._gradients)
        readers = [Reader(name, 0) for name in names]
        return [hessian._replace(readers=readers, amax=amax, shortfalls=shortfalls)]

    def _gradients(self, seed: int) -> dict[str, Tensor]:
        names = self.stages[0]
        parameters = [self._clean.model.get_parameter(name) for name in names]
        found = probe_gradients(self._clean, self._block, parameters, seed) or ()
        return {
            name: gradient if parameter.is_set_to(self._weights[name]) else gradient.T
            for name, parameter, gradient in zip(names, parameters, found, strict=False)
        }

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
