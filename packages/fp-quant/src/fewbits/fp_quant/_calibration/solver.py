"""GPTQ (Frantar et al., 2022) for any scheme.

Columns are rounded one at a time, and those still to come absorb the error. With the Hessian as
U·D·Uᵀ, where U is unit upper triangular, column k is rounded from w[k] + Σ U[j, k]·(w[j] - q[j])
over j < k, and its own rounding error costs D[k]. That form needs no inverse. Matrices are held
transposed, so that a column is contiguous.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fewbits.kernels import PackedMatrix, Scheme

from .._tensor.rows import multipliers, scales_by_row
from .coupling import Coupling, coupling_of
from .grid import Rounder, best_scales, packed_codes
from .hessians import Hessian

# Errors reach later columns in two steps, so that nearly all the work is large matmuls.
_RUN, _PANEL = 16, 128
# The fewer tokens there are for each column, the less their correlations are trusted. Making up for
# earlier layers overfits more easily than rounding does.
_ROUNDING_DAMPING, _CORRECTION_DAMPING = 4, 12


def _solve_unit(triangle: Tensor, right: Tensor, upper: bool) -> Tensor:
    solved: Tensor = torch.linalg.solve_triangular(triangle, right, upper=upper, unitriangular=True)
    return solved


def _typical(hessian: Tensor) -> Tensor:
    """The usual share of the mean diagonal would drown a layer that has one massive channel."""
    diagonal = hessian.diagonal()
    return diagonal[diagonal > 0].median().clamp(min=diagonal.max() * 1e-30)


def _factors(hessian: Tensor, damping: float, order: Tensor) -> tuple[Tensor, Tensor]:
    """U and the diagonal of D, for the damped Hessian with its columns in this order."""
    backwards = order.flip(0)
    matrix = hessian.index_select(0, backwards).index_select(1, backwards).div_(_typical(hessian))
    matrix.diagonal().mul_(1.01).add_(0.01 + damping)
    lower, failed = torch.linalg.cholesky_ex(matrix.T)
    if failed:  # only rounding error in the Hessian can do this, and it is far below the diagonal
        matrix.diagonal().mul_(2)
        lower = torch.linalg.cholesky(matrix.T)
    del matrix
    upper = lower.flip(0, 1)
    pivots = upper.diagonal().clone()
    return upper.div_(pivots), pivots.square_()


def _column_order(energy: Tensor, together: int) -> Tensor:
    """The strongest inputs first, keeping each ``together`` neighbours side by side."""
    strongest, within = energy.view(-1, together).sort(dim=1, descending=True, stable=True)
    groups = strongest[:, 0].argsort(descending=True, stable=True)
    return (within[groups] + together * groups[:, None]).flatten()


class _Rows(NamedTuple):
    """Some rows of a matrix: their values in the solver's order, and their blocks' scales."""

    columns: Tensor
    stored: Tensor
    divisor: Tensor | None

    def pick(self, rows: Tensor) -> _Rows:
        divisor = None if self.divisor is None else self.divisor[rows]
        return _Rows(self.columns[:, rows], self.stored[:, rows], divisor)


class _Solver:
    """For rows that share a Hessian and a scheme. Columns are padded to whole blocks."""

    def __init__(self, hessian: Hessian, scheme: Scheme, search: bool) -> None:
        self.scheme, self.search, cols = scheme, search, len(hessian.matrix)
        self.width = min(scheme.block[1] or cols, cols)
        # A scale is chosen for the values that its block has by then, so a block is one run.
        self.run = self.width if search else _RUN
        self.padding = -cols % self.width
        gram = F.pad(hessian.matrix, (0, self.padding) * 2) if self.padding else hessian.matrix
        self.gram, self.scarcity = gram, min(len(gram) / hessian.tokens, 1)
        self.order = _column_order(gram.diagonal(), self.width if search else 1)
        self.feedback, self.costs = _factors(gram, _ROUNDING_DAMPING * self.scarcity, self.order)

    def ordered(self, columns: Tensor) -> Tensor:
        padded = F.pad(columns, (0, 0, 0, self.padding)) if self.padding else columns
        return padded.float().contiguous().index_select(0, self.order)

    def whitened(self, columns: Tensor) -> Tensor:
        """U⁻¹ times them. Of a gradient for the weights, that is the one for rounding errors."""
        return _solve_unit(self.feedback, self.ordered(columns), upper=True)

    def least_squares(self, shortfall: Tensor) -> Tensor:
        """H⁻¹ times it, in the solver's order: the change of weights that would best supply it."""
        upper, pivots = _factors(self.gram, _CORRECTION_DAMPING * self.scarcity, self.order)
        half = _solve_unit(upper, self.ordered(shortfall / _typical(self.gram)), upper=True)
        return _solve_unit(upper.T, half.div_(pivots[:, None]), upper=False)

    def _choose_scales(self, rows: _Rows, run: slice, drift: Tensor) -> Tensor:
        """``drift`` is what earlier runs feed into this one, which is a block."""
        moved = _solve_unit(self.feedback[run, run].T, drift, upper=False)
        values, costs = rows.columns[run] + moved, self.costs[run]
        stored, scales = best_scales(values, costs, self.scheme, rows.divisor)
        rows.stored[self.order[run][:1] // self.width] = stored
        return scales.expand_as(drift)

    def sweep(self, rows: _Rows) -> tuple[Tensor, Tensor]:
        """Rounds each column in turn. It gives the elements, and the columns less their values."""
        columns, feedback = rows.columns, self.feedback
        known = None if self.search else multipliers(rows.stored, self.scheme, rows.divisor)
        elements, errors = torch.empty_like(columns), torch.zeros_like(columns)
        rounder = Rounder(self.scheme.element, errors[0])
        size = max(_PANEL // self.run, 1) * self.run
        for first in range(0, len(errors), size):
            drifts = feedback[:first, first : first + size].T @ errors[:first]
            for start, drift in zip(itertools.count(first, self.run), drifts.split(self.run)):
                run = slice(start, start + len(drift))
                drift.addmm_(feedback[first:start, run].T, errors[first:start])
                if known is None:
                    scales = self._choose_scales(rows, run, drift)
                else:
                    scales = known.index_select(0, self.order[run] // self.width)
                values, own, within = columns[run], errors[run], feedback[run, run].T.contiguous()
                targets, so_far = drift.add_(values), own.T
                steps = zip(targets, within, scales, elements[run], values, own, strict=True)
                for target, weights, scale, element, value, error in steps:
                    rounder(target.addmv_(so_far, weights).div_(scale), element)
                    torch.addcmul(value, element, scale, value=-1, out=error)
        return elements, errors

    def coupled_sweeps(self, rows: _Rows, coupling: Coupling) -> tuple[Tensor, Tensor]:
        elements, errors = torch.empty_like(rows.columns), torch.empty_like(rows.columns)
        for half in coupling.leading, coupling.following:
            if half is coupling.following:
                rows.columns[:, half] += errors[:, coupling.leading] @ coupling.gains
            elements[:, half], errors[:, half] = self.sweep(some := rows.pick(half))
            rows.stored[:, half] = some.stored
        return elements, errors


def can_search(scheme: Scheme) -> bool:
    """A scale that many rows share, or a very long block, is left as round-to-nearest chose it."""
    height, width = scheme.block
    return height == 1 and width is not None and width <= _PANEL


@torch.inference_mode()
def refine(
    matrices: Sequence[Tensor],
    rounded: Sequence[PackedMatrix],
    hessian: Hessian,
    search: bool,
    names: Sequence[str] = (),
) -> list[bool]:
    """Overwrites the codes of each round-to-nearest matrix, and with ``search`` its block scales.

    ``names`` are the matrices' in the Hessian's shortfalls and gradients. A matrix whose result
    would overflow its dtype is left as it was, and gets False.
    """

    def effects(seed: int) -> Tensor | None:
        found = hessian.gradients(seed)
        return solver.whitened(torch.cat([found[name] for name in names]).T) if found else None

    solver = _Solver(hessian, rounded[0].scheme, search)
    divisors = [p.global_scale.expand(p.rows) for p in rounded if p.global_scale is not None]
    rows = _Rows(
        solver.ordered(torch.cat([matrix.T for matrix in matrices], 1)),
        torch.cat([scales_by_row(packed) for packed in rounded]).T.contiguous(),
        torch.cat(divisors) if divisors else None,
    )
    if hessian.shortfalls:
        shortfall = torch.cat([hessian.shortfalls[name] for name in names], 1)
        rows.columns.add_(solver.least_squares(shortfall))
    coupling = coupling_of(effects)
    elements, errors = solver.coupled_sweeps(rows, coupling) if coupling else solver.sweep(rows)
    largest = errors.sub_(rows.columns).abs_().amax(0)
    elements = torch.index_select(elements, 0, solver.order.argsort(), out=errors)
    done, start = [], 0
    for matrix, packed in zip(matrices, rounded, strict=True):
        own = slice(start, start := start + packed.rows)
        done.append(bool(largest[own].max() <= torch.finfo(matrix.dtype).max))
        if done[-1]:
            values = elements[: packed.cols, own].T
            packed.codes.copy_(packed_codes(values, packed.scheme.element))
            if search:
                packed.scales.copy_(rows.stored[:, own].T)
    return done
