"""GPTQ (Frantar et al., 2022) for any scheme.

Columns are rounded one at a time, and those still to come absorb the error. With the Hessian as
U·D·Uᵀ, where U is unit upper triangular, column k is rounded from w[k] + Σ U[j, k]·(w[j] - q[j])
over j < k, and its own rounding error costs D[k]. That form needs no inverse. Matrices are held
transposed, so that a column is contiguous.

A second sweep is coordinate descent: each column is rounded again, given all the others. That is
the same rule with H[j, k] / H[k, k] in place of U[j, k], over every other j.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fewbits.kernels import E8M0, PackedMatrix, Scheme

from .._tensor.rows import multipliers, scales_by_row
from .grid import CACHED_ELEMENTS, Rounder, best_scales, packed_codes
from .hessians import Hessian

# Errors reach later columns in two steps, so that nearly all the work is large matmuls.
_RUN, _PANEL = 16, 128
# The share of the earlier layers' error that a layer makes up for. All of it would overfit.
_CORRECTION = 0.7


def _typical(hessian: Tensor) -> Tensor:
    """The usual share of the mean diagonal would drown a layer that has one massive channel."""
    diagonal = hessian.diagonal()
    return diagonal[diagonal > 0].median().clamp(min=diagonal.max() * 1e-30)


def _damped(hessian: Tensor, tokens: int, order: Tensor) -> Tensor:
    matrix = hessian[order[:, None], order].div_(_typical(hessian))
    # The fewer tokens there are for each column, the less their correlations are trusted.
    matrix.diagonal().mul_(1.01).add_(min(0.01 + 2.5 * len(hessian) / tokens, 3))
    return matrix


def _factors(hessian: Tensor, tokens: int, order: Tensor) -> tuple[Tensor, Tensor]:
    """U and the diagonal of D, for the damped Hessian with its columns in this order."""
    matrix = _damped(hessian, tokens, order.flip(0))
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


class _Problem:
    """Rows that share a Hessian and a scheme. Columns are padded to whole blocks."""

    def __init__(
        self,
        matrices: Sequence[Tensor],
        rounded: Sequence[PackedMatrix],
        hessian: Hessian,
        search: bool,
        shortfall: Tensor | None,
    ) -> None:
        self.scheme = scheme = rounded[0].scheme
        cols = rounded[0].cols
        self.width = min(scheme.block[1] or cols, cols)
        divisors = [p.global_scale.expand(p.rows) for p in rounded if p.global_scale is not None]
        self.divisor = torch.cat(divisors) if divisors else None
        self.stored = torch.cat([scales_by_row(packed) for packed in rounded]).T.contiguous()
        self.scales = multipliers(self.stored, scheme, self.divisor)
        # A fine scale is best chosen late, for the values that its block then has. A power of two
        # gains less from that than from a free order of columns.
        self.late = searches_late(scheme, search)
        self.run = self.width if self.late else _RUN
        columns = torch.cat([matrix.T for matrix in matrices], 1).float().contiguous()
        gram = hessian.matrix
        if padding := -cols % self.width:
            columns, gram = F.pad(columns, (0, 0, 0, padding)), F.pad(gram, (0, padding) * 2)
        self.gram, self.tokens = gram, hessian.tokens
        self.order = _column_order(gram.diagonal(), self.width if self.late else 1)
        self.feedback, self.costs = _factors(gram, hessian.tokens, self.order)
        if shortfall is not None:
            moves = self._least_squares(F.pad(shortfall / _typical(gram), (0, 0, 0, padding)))
            columns.index_add_(0, self.order, moves, alpha=_CORRECTION)
        if search and not self.late:
            self._choose_early(columns)
        self.columns = columns.index_select(0, self.order)

    def _least_squares(self, shortfall: Tensor) -> Tensor:
        """H⁻¹ times it, in the solver's order: the change of weights that would best supply it."""
        solve = partial(torch.linalg.solve_triangular, unitriangular=True)
        half = solve(self.feedback, shortfall[self.order], upper=True).div_(self.costs[:, None])
        moves: Tensor = solve(self.feedback.T, half, upper=False)
        return moves

    def _choose_early(self, columns: Tensor) -> None:
        blocks = columns.unflatten(0, (-1, self.width))
        costs = self.costs[self.order.argsort()].view(-1, self.width)
        step = max(CACHED_ELEMENTS // blocks[0].numel(), 1)
        for start in range(0, len(blocks), step):
            some = slice(start, start + step)
            found = best_scales(blocks[some], costs[some], self.scheme, self.divisor)
            self.stored[some], self.scales[some] = found

    def _choose_late(self, run: slice, drift: Tensor) -> None:
        """``drift`` is what earlier runs feed into this one, which is a block."""
        block, within = self.order[run][:1] // self.width, self.feedback[run, run].T
        moved = torch.linalg.solve_triangular(within, drift, upper=False, unitriangular=True)
        values, costs = (self.columns[run] + moved)[None], self.costs[None, run]
        found = best_scales(values, costs, self.scheme, self.divisor)
        self.stored[block], self.scales[block] = found

    def _sweep(self, elements: Tensor, errors: Tensor, is_first: bool) -> None:
        """Rounds each column in turn. ``errors`` is the columns less their values so far."""
        feedback, rounder = self.feedback, Rounder(self.scheme.element, errors[0])
        size = max(_PANEL // self.run, 1) * self.run
        for first in range(0, len(errors), size):
            panel, known = slice(first, first + size), slice(first if is_first else None)
            drifts = feedback[known, panel].T @ errors[known]
            changes = torch.zeros_like(drifts)
            for start in range(0, len(drifts), self.run):
                drift, own = drifts[start : start + self.run], changes[start : start + self.run]
                run = slice(first + start, first + start + len(drift))
                drift.addmm_(feedback[first : run.start, run].T, changes[:start])
                if is_first and self.late:
                    self._choose_late(run, drift)
                scales = self.scales.index_select(0, self.order[run] // self.width)
                values, within = self.columns[run] - errors[run], feedback[run, run].T.contiguous()
                targets, changed = drift.add_(values), own.T
                steps = zip(targets, within, scales, elements[run], values, own, strict=True)
                for target, weights, scale, element, value, change in steps:
                    rounder(target.addmv_(changed, weights).div_(scale), element)
                    torch.addcmul(value, element, scale, value=-1, out=change)
            errors[panel] += changes

    def solve(self) -> tuple[Tensor, Tensor]:
        """The elements in their own order, [columns, rows], and the largest value of each row."""
        elements, errors = torch.empty_like(self.columns), torch.zeros_like(self.columns)
        self._sweep(elements, errors, is_first=True)
        del self.feedback
        damped = _damped(self.gram, self.tokens, self.order)
        self.feedback = damped.div_(damped.diagonal().clone())
        self._sweep(elements, errors, is_first=False)
        largest = errors.sub_(self.columns).abs_().amax(0)
        return torch.index_select(elements, 0, self.order.argsort(), out=errors), largest


def can_search(scheme: Scheme) -> bool:
    """A scale that many rows share, or a very long block, is left as round-to-nearest chose it."""
    height, width = scheme.block
    return height == 1 and width is not None and width <= _PANEL


def searches_late(scheme: Scheme, search: bool) -> bool:
    return search and can_search(scheme) and scheme.scale != E8M0


@torch.inference_mode()
def refine(
    matrices: Sequence[Tensor],
    rounded: Sequence[PackedMatrix],
    hessian: Hessian,
    search: bool,
    shortfall: Tensor | None,
) -> list[bool]:
    """Overwrites the codes of each round-to-nearest matrix, and with ``search`` its block scales.

    ``shortfall`` joins the matrices' entries of ``Hessian.shortfalls``, as [columns, rows].
    A matrix whose result would overflow its dtype is left as it was, and gets False.
    """
    problem = _Problem(matrices, rounded, hessian, search, shortfall)
    elements, largest = problem.solve()
    done, start = [], 0
    for matrix, packed in zip(matrices, rounded, strict=True):
        rows = slice(start, start := start + packed.rows)
        done.append(bool(largest[rows].max() <= torch.finfo(matrix.dtype).max))
        if done[-1]:
            packed.codes.copy_(packed_codes(elements[: packed.cols, rows].T, packed.scheme.element))
            if search:
                packed.scales.copy_(problem.stored[:, rows].T)
    return done
