"""DDP's gradient all-reduce in 8 bits."""

# DDP compares the hook's annotations with the classes themselves, so they must not be strings.
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]

from fewbits.kernels import E4M3, E8M0, PackedMatrix, Scheme, dequantize_blocks

from .. import _internals
from .._casts import cast_untransposed

_BLOCK = 128
_SCHEME = Scheme(E4M3, _BLOCK, E8M0)


def _message(values: Tensor) -> Tensor:
    """A row of bytes for each block: its codes, and then its scale."""
    packed = cast_untransposed(values.view(-1, _BLOCK), _SCHEME)
    return torch.cat([packed.codes, packed.scales], 1)


def _values(message: Tensor) -> Tensor:
    return dequantize_blocks(PackedMatrix(_SCHEME, _BLOCK, message[:, :-1], message[:, -1:]))


def _average_(bucket: GradBucket, group: Any) -> None:
    ranks = dist.get_world_size(group)
    if ranks == 1:
        return
    # Each gradient starts a block, so the result does not depend on how DDP fills its buckets.
    grads = bucket.buffer().split([grad.numel() for grad in bucket.gradients()])
    zeros = grads[0].new_zeros(ranks * _BLOCK)
    pieces = [piece for grad in grads for piece in (grad, zeros[: -len(grad) % _BLOCK])]
    pieces.append(zeros[: -sum(map(len, pieces)) % len(zeros)])
    sent = _message(torch.cat(pieces))
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    total = functools.reduce(torch.add, _values(received).view(ranks, -1))
    dist.all_gather(list(received.chunk(ranks)), _message(total.div_(ranks)), group=group)
    averages = _values(received).view(-1).split(list(map(len, pieces)))
    _internals.foreach_copy_(grads, averages[:-1:2])


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def fp8_allreduce_hook(group: Any, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """For ``ddp.register_comm_hook(group, fp8_allreduce_hook)``; None is the default group.

    Each rank receives all ranks' FP8 values for one slice, averages them in fp32, and all-gathers
    the result in FP8. So a gradient is rounded twice at any world size. A value that is not
    finite makes its block of 128 NaN on every rank.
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
            _average_(bucket, group)
            future.set_result(grads)
    else:
        _average_(bucket, group)
        future = torch.futures.Future()
        future.set_result(grads)
    return future
