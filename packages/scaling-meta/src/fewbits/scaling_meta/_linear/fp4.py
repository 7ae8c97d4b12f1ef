"""Casts a layer's operands by an FP4 recipe."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fewbits.kernels import PackedMatrix
from fewbits.kernels import _direct as direct

from .._distributed.ranks import maximum_over
from .call import Call
from .recipes import RECIPES
from .state import LayerState


def _offset(size: int, groups: list[Any]) -> int:
    """Where this rank's shard starts, if shards are equal and hold whole runs of noise."""
    index = 0
    for group in groups:
        index = index * group.size() + group.rank()
    return index * (size + -size % 8)


def cast_operand(
    layer: LayerState, x: Tensor, role: str, call: Call, wanted: tuple[bool, bool]
) -> tuple[PackedMatrix | None, PackedMatrix | None]:
    """The casts of ``x`` and of ``x.T``, each if it is wanted."""
    recipe, x = RECIPES[call.recipe], x.contiguous()
    scheme, (down, across) = getattr(recipe, role), call.groups_of(role)
    hadamard = recipe.hadamard and wanted[1] and role != "weight"
    plain = rotated = key = straight = transposed = None
    if scheme.has_global_scale and hadamard:
        plain, rotated = maximum_over(direct.hadamard_maxima(x), down + across).unbind()
    elif scheme.has_global_scale:
        plain = rotated = maximum_over(direct.maxima(x, False), down + across)
    if recipe.stochastic and role == "ograd":
        clock, place = layer._noise
        key = clock.next_key(place, call.stream, x.device).words
    row, col = _offset(x.shape[0], down), _offset(x.shape[1], across)
    if wanted[0]:
        job = direct.Fp4Cast(False, False, plain, key, (row, col))
        straight = direct.cast_fp4(x, scheme, job)
    if wanted[1]:
        job = direct.Fp4Cast(True, hadamard, rotated, key, (col, row))
        transposed = direct.cast_fp4(x, scheme, job)
    return straight, transposed
