"""DDP's first broadcast, with codes and scales in place of dequantized values."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._internals import broadcast_coalesced, disabled_torch_function
from .._tensor.quantized import QuantizedTensor


class AlreadyBroadcast(Tensor):
    """Takes a quantized weight's place in the list that DDP broadcasts itself."""

    __torch_function__ = disabled_torch_function


def broadcast_packed(sync: dict[str, Any]) -> None:
    """Gives every rank the source rank's quantized weights. The module must have one.

    ``sync`` holds the arguments of torch's ``_sync_module_states``.
    """
    module, group = sync["module"], sync["process_group"]
    buffers = module.named_buffers() if sync["broadcast_buffers"] else ()
    weights = {
        name: weight
        for name, weight in (*module.named_parameters(), *buffers)
        if type(weight) is QuantizedTensor and name not in sync["params_and_buffers_to_ignore"]
    }
    parts = [part for weight in weights.values() for part in weight._parts()]
    _require_same_packing(weights, group, parts[0].device)
    broadcast_coalesced(group, parts, sync["broadcast_bucket_size"], sync["src"])


def _require_same_packing(
    weights: dict[str, QuantizedTensor], group: Any, device: torch.device
) -> None:
    """Two schemes can have the same size, and one's bytes would then be read as the other's."""
    packings = repr([(name, weight._packing()) for name, weight in weights.items()])
    mine = torch.tensor(list(hashlib.sha256(packings.encode()).digest()), device=device)
    everyones = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(everyones, mine, group)
    if others := [rank for rank, it in enumerate(everyones) if not torch.equal(it, everyones[0])]:
        raise RuntimeError(
            f"DistributedDataParallel: ranks {others} differ from rank 0 in the names, schemes or "
            "shapes of their quantized weights, or in their activations. Quantize with the same "
            "arguments on every rank."
        )
