"""Records ``uniform_`` and ``normal_``, whose use of random numbers is known in advance."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._graph.memory import CPU, Layout, storage_of
from .._graph.placeholders import cell_of
from .._graph.steps import Cell, Outputs, Step, UnavailableError, Version
from .._internals import Op
from .._rng import mersenne
from .._rng.mersenne import STATE_BYTES, WORDS
from .._rng.reservations import Reservation, RngReserver
from .bounds import bounds_of_normal
from .operators import Kwargs, aten

_UNIFORM, _NORMAL = aten.uniform_.default, aten.normal_.default

# Kernels fill this many elements at a time.
_VECTOR = 16


class Fill(Step):
    __slots__ = ("_layout", "_numbers", "_op", "_parameters")

    def __init__(self, op: Op, args: Any, cell: Cell, numbers: Reservation) -> None:
        self._op, self._layout, self._parameters = op, Layout.of(args[0]), args[1:]
        self._numbers, layout = numbers, self._layout
        is_whole = layout.covers(cell.nbytes) and not (layout.conjugated or layout.negated)
        super().__init__(edits=() if is_whole else [cell.version])
        if op is _NORMAL and is_whole:
            self.bounds = bounds_of_normal(layout.dtype, *self._parameters)

    def run(self, edits: list[UntypedStorage], reads: object, wanted: object) -> Outputs:
        layout, generator = self._layout, self._numbers.generator()
        if edits:
            tensor = layout.over(edits[0])
        else:
            tensor = torch.empty_strided(
                layout.shape, layout.strides, dtype=layout.dtype, device=CPU
            )
        # The methods cost a quarter of what the operators do.
        draw = tensor.uniform_ if self._op is _UNIFORM else tensor.normal_
        draw(*self._parameters, generator=generator)
        if not self._numbers.was_used_up(generator):
            raise UnavailableError(
                f"init_meta_context: {self._op} drew more or fewer random numbers than were set "
                f"aside for it. This release does not know how torch {torch.__version__} draws."
            )
        return {0: storage_of(tensor)}


def record_fill(reserver: RngReserver, op: Op, args: Any, kwargs: Kwargs) -> bool:
    """Records the op if it is such a draw, and says whether it was."""
    cell = cell_of(args[0]) if op is _UNIFORM or op is _NORMAL else None
    generator = kwargs.get("generator") or torch.default_generator
    if cell is None or cell.is_resident or not cell.device == generator.device == CPU:
        return False
    words = _words_drawn(op, *args)
    if words is not None:
        cell.contents = Version(Fill(op, args, cell, reserver.reserve(generator, words)))
    return words is not None


def _words_drawn(op: Op, tensor: Tensor, *parameters: float) -> int | None:
    vectors, rest = divmod(tensor.numel(), _VECTOR)
    if op is _NORMAL and not (vectors and tensor.is_contiguous()):
        return None  # these are made in pairs, and a spare one stays in the generator
    short = _measure(op, tensor.dtype, min(vectors, 1) * _VECTOR + rest, *parameters)
    if vectors <= 1 or short is None:
        return short
    longer = _measure(op, tensor.dtype, 2 * _VECTOR + rest, *parameters)
    return longer and short + (vectors - 1) * (longer - short)


@functools.lru_cache(maxsize=1024)
def _measure(op: Op, dtype: torch.dtype, count: int, *parameters: float) -> int | None:
    """Asks the kernel, since the answer depends on the dtype and on torch's version."""
    generator = torch.Generator(CPU)
    before = mersenne.state_of(generator)
    op(torch.empty(count, dtype=dtype, device=CPU), *parameters, generator=generator)
    after = mersenne.state_of(generator)
    if len(after) != STATE_BYTES or after[WORDS.stop :] != before[WORDS.stop :]:
        return None
    return mersenne.index_in_block(generator)
