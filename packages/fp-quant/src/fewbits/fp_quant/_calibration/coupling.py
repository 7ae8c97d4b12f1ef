"""Lets the rows of a layer that matter little absorb the errors of those that matter much.

Attention can magnify errors in a few directions of its queries and keys many times. Gradients
show those directions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice, takewhile
from typing import NamedTuple, cast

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


def _share_left(coupling: Coupling, probes: Iterable[Tensor]) -> float:
    """How much of the leading rows' harm the coupling leaves. NaN without probes."""
    harm = left = coupling.gains.new_zeros(())
    for effects in probes:
        caused = effects[:, coupling.leading]
        harm = harm + caused.square().sum()
        left = left + (caused - effects[:, coupling.following] @ coupling.gains.T).square().sum()
    return float(left / harm)


def coupling_of(effects_of: Callable[[int], Tensor | None]) -> Coupling | None:
    """One that at least halves the leading rows' harm for probes that it was not fitted to.

    ``effects_of(seed)`` is a probe's gradient for each rounding error, as [columns, rows].
    """
    found = takewhile(lambda effects: effects is not None, map(effects_of, range(_PROBES)))
    probes = (effects / effects.norm() for effects in cast(Iterator[Tensor], found))
    if (first := next(probes, None)) is None or not _is_uneven(first):
        return None
    gram, second = first.T @ first, list(islice(probes, 1))
    # Where one probe tells nothing about the next, more of them do not either.
    if not _share_left(_fitted(gram), second) < 1:
        return None
    for effects in chain(second, islice(probes, _PROBES - _HELD_OUT - 2)):
        gram.addmm_(effects.T, effects)
    coupling = _fitted(gram)
    return coupling if _share_left(coupling, probes) < 0.5 else None
