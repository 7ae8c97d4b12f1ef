"""Gradient clipping for parameters that lie on several device meshes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import utils

from fewbits.kernels._shared.protocol import is_dtensor, local_part


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """torch's function, which here also takes gradients that are not all on one device mesh.

    That happens when FSDP2 is combined with tensor parallelism. The norm is then an ordinary fp32
    tensor, equal on every rank, and a gradient that is not a DTensor counts as replicated.
    """
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    grads = [param.grad for param in listed if param.grad is not None]
    if len({getattr(grad, "device_mesh", None) for grad in grads}) < 2:
        given = listed or parameters  # torch warns of a generator that was used up
        return utils.clip_grad_norm_(given, max_norm, norm_type, error_if_nonfinite, foreach)
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise ValueError(
            f"clip_grad_norm_: across meshes, norm_type must be above 0, not {norm_type}."
        )
    norms = []
    for groups, parts in _by_groups(grads).items():
        filled = [part for part in parts if part.numel()]
        norm = utils.get_total_norm(filled, norm_type, foreach=foreach)
        norm = norm.to(parts[0].device, torch.float32).reshape(1)
        for group in groups:
            theirs = norm.new_empty(group.size(), 1)
            dist.all_gather(list(theirs), norm, group)
            norm = torch.linalg.vector_norm(theirs, norm_type, 0)
        norms.append(norm)
    total = utils.get_total_norm(norms, norm_type, error_if_nonfinite)
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for part in map(local_part, grads):
        part.mul_(factor.to(part.device))
    return total


def _by_groups(grads: list[Any]) -> dict[tuple[Any, ...], list[Tensor]]:
    """This rank's shards, keyed by the process groups that hold the other shards."""
    parts: dict[tuple[Any, ...], list[Tensor]] = {}
    for grad in grads:
        if is_dtensor(grad) and any(place.is_partial() for place in grad.placements):
            grad = grad.full_tensor()
        places = enumerate(grad.placements if is_dtensor(grad) else ())
        groups = [grad.device_mesh.get_group(dim) for dim, how in places if not how.is_replicate()]
        parts.setdefault(tuple(groups), []).append(local_part(grad))
    return parts
