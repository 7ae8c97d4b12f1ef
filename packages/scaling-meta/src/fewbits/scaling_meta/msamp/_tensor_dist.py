"""Collectives on lists of tensors, scaled or not. Without a process group they do nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._tensor import ScalingTensor, cast_afresh

Tensors = Iterable[Tensor | ScalingTensor]


@torch.no_grad()
def _in_place(tensors: Tensors, collective: Callable[[Tensor], Any]) -> None:
    for tensor in tensors if dist.is_initialized() else ():
        values = (tensor.float() if isinstance(tensor, ScalingTensor) else tensor).contiguous()
        collective(values)
        if not isinstance(tensor, Tensor):
            tensor.copy_(cast_afresh(values, tensor.qtype))
        elif values is not tensor:
            tensor.copy_(values)


class TensorDist:
    """A ``ScalingTensor`` travels in fp32, so the ranks' scales may differ."""

    @staticmethod
    def broadcast(tensors: Tensors, src: int, *, group: Any = None) -> None:
        _in_place(tensors, lambda values: dist.broadcast(values, src, group))

    @staticmethod
    def all_reduce_sum(tensors: Tensors) -> None:
        _in_place(tensors, dist.all_reduce)

    @staticmethod
    def all_reduce_avg(tensors: Tensors) -> None:
        _in_place(tensors, lambda values: dist.all_reduce(values.div_(dist.get_world_size())))
