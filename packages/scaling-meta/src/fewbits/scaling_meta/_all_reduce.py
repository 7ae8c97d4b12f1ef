"""DDP's gradient all-reduce in 8 bits."""

# DDP compares the hook's annotations with the classes themselves, so they must not be strings.
import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]

from fewbits.kernels import E4M3, E8M0, PackedMatrix, Scheme, cast_fp8, dequantize_blocks

_BLOCK = 128
_SCHEME = Scheme(E4M3, _BLOCK, E8M0)


def _message(values: Tensor) -> Tensor:
    """A row of bytes for each block: its codes, and then its scale."""
    packed = cast_fp8(values.view(-1, _BLOCK), _SCHEME)[0]
    assert packed is not None
    return torch.cat([packed.codes, packed.scales], 1)


def _values(message: Tensor) -> Tensor:
    return dequantize_blocks(PackedMatrix(_SCHEME, _BLOCK, message[:, :-1], message[:, -1:]))


def _average_(grads: Tensor, group: Any) -> None:
    ranks = dist.get_world_size(group)
    if ranks == 1:
        return
    sent = _message(F.pad(grads, (0, -len(grads) % (ranks * _BLOCK))))
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    mine = _message(_values(received).view(ranks, -1).sum(0).div_(ranks))
    dist.all_gather(list(received.chunk(ranks)), mine, group=group)
    grads.copy_(_values(received).view(-1)[: len(grads)])


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def fp8_allreduce_hook(group: Any, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """For ``ddp.register_comm_hook(group, fp8_allreduce_hook)``; None is the default group.

    Each rank receives everybody's codes for one slice, averages them in fp32, and shares the
    result as codes. So a gradient is rounded twice, however many ranks there are. A value that is
    not finite makes its block of 128 NaN on every rank.
    """
    grads = bucket.buffer()
    if grads.layout != torch.strided:
        raise RuntimeError("fp8_allreduce_hook: a gradient is sparse, which it cannot send.")
    future: torch.futures.Future[Tensor]
    # Both collectives are issued here, since callbacks would issue them in no fixed order.
    if grads.is_cuda:
        future, stream = torch.futures.Future(devices=[grads.device]), _side_stream(grads.device)
        stream.wait_stream(torch.cuda.current_stream(grads.device))
        with torch.cuda.stream(stream):
            _average_(grads, group)
            future.set_result(grads)
    else:
        _average_(grads, group)
        future = torch.futures.Future()
        future.set_result(grads)
    return future
