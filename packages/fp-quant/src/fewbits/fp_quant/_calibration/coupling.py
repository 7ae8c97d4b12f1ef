"""Lets the rows of a layer that matter little absorb the errors of those that matter much.

Attention can magnify errors in a few directions of its queries and keys many times. Gradients
show those directions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._internals import tree_leaves
from .blocks import Replay
from .inputs import raise_if_the_machines_fault

# Gradients come from a few tokens of each input, so it takes many probes to see past those.
_PROBES, _HELD_OUT = 16, 4
_DAMPING = 0.2


class Coupling(NamedTuple):
    """Once the ``leading`` rows have errors E, those that follow move by E @ ``gains``."""

    leading: Tensor
    following: Tensor
    gains: Tensor


def relative_probe(values: Tensor, generator: torch.Generator) -> Tensor:
    """Its squared gradient is, on average, that of each row's error relative to its norm."""
    norms: Tensor = values.detach().norm(dim=-1, keepdim=True)
    noise = torch.randn(values.shape, generator=generator).to(values)
    return (values * noise / norms.masked_fill_(norms == 0, torch.inf)).sum()


def probe_gradients(
    replay: Replay, block: nn.Module | None, parameters: Sequence[Tensor], seed: int
) -> Sequence[Tensor] | None:
    """Of a random function of the block's output. None if the block has no gradient."""
    if any(parameter.is_inference() for parameter in parameters):
        return None
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        try:
            for parameter in parameters:
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_()
            for output in tree_leaves(replay.run(seed % len(replay), block, torch.enable_grad())):
                if isinstance(output, Tensor) and output.requires_grad:
                    with torch.enable_grad():
                        probe = relative_probe(output.float(), torch.Generator().manual_seed(seed))
                    return torch.autograd.grad(probe, parameters)
        except (RuntimeError, ValueError) as error:
            raise_if_the_machines_fault(error)
    return None


def _fitted(gram: Tensor) -> Coupling:
    """Ridge regression of the leading rows' effects on the others'."""
    harms = gram.diagonal()
    leading, following = harms.argsort(descending=True, stable=True).tensor_split(2)
    absorbers = gram[following[:, None], following]
    absorbers.diagonal().mul_(1 + _DAMPING).add_(1e-4 * harms.mean())
    factor = torch.linalg.cholesky_ex(absorbers).L
    gains = torch.cholesky_solve(gram[following[:, None], leading], factor).T
    return Coupling(leading, following, gains)


def _is_uneven(effects: Tensor) -> bool:
    """Whether an eighth of the rows does three quarters of the harm."""
    harms = effects.square().sum(0)
    return bool(harms.topk(len(harms) // 8).values.sum() > 0.75 * harms.sum())


def coupling_of(effects_of: Callable[[int], Tensor | None]) -> Coupling | None:
    """One that at least halves the leading rows' harm for probes that it was not fitted to.

    ``effects_of(seed)`` is a probe's gradient for each rounding error, as [columns, rows].
    """
    if (effects := effects_of(0)) is None or not _is_uneven(effects):
        return None
    gram = effects.new_zeros(2 * effects.shape[1:])
    harm = left = 0.0
    for seed in range(_PROBES):
        if seed and (effects := effects_of(seed)) is None:
            return None
        effects = effects / effects.norm()
        if seed < _PROBES - _HELD_OUT:
            gram.addmm_(effects.T, effects)
            continue
        if not harm:
            coupling = _fitted(gram)
        caused = effects[:, coupling.leading]
        harm += float(caused.square().sum())
        left += float((caused - effects[:, coupling.following] @ coupling.gains.T).square().sum())
    return coupling if left < harm / 2 else None
