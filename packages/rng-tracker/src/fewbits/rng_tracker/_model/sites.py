"""A named place in a model that drops out, and the masks of its calls."""

from __future__ import annotations

import functools
import weakref

import torch
from torch import Tensor, nn

from fewbits.kernels import Key
from fewbits.kernels._shared.protocol import is_dtensor

from .._keyed.keys import digest, key
from .._keyed.ops import drop_shard
from .._keyed.shards import Shard, like_dtensor, locate
from .._megatron.layout import splits_samples
from .inspection import is_tensor_parallel
from .steps import Step, next_call


@functools.cache
def _multiplier(axis: int) -> int:
    return int.from_bytes(digest(0, "row", axis), "little") >> 1 | 1


def _row_ids(samples: Tensor, shard: Shard, batch_dim: int, device: torch.device) -> Tensor:
    """A stored format: a sum of the sample's id and the other indices, each times a constant.

    Counting rows instead would make a sample's mask depend on how far its batch was padded.
    """
    rows = torch.zeros((), dtype=torch.int64, device=device)
    for dim in range(len(shard.shape) - 1):
        indices = shard.indices(dim, device)
        if dim == batch_dim:
            indices = samples.to(device)[indices]
        axis = 0 if dim == batch_dim else dim + (dim < batch_dim)
        rows = rows.unsqueeze(-1) + indices * _multiplier(axis)
    return rows & (2**63 - 1)


class TensorParallelCheck:
    """Whether a model is tensor-parallel. Its modules share one walk over it in each step."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._passed_in: Step | None = None

    def finds_tensor_parallelism(self, step: Step) -> bool:
        if self._passed_in is not step:
            model = self._model()
            if model is not None and is_tensor_parallel(model):
                return True
            self._passed_in = step
        return False


class Site:
    """In these methods, ``heads`` is which piece of dimension 1 an input is known to hold."""

    seed: int
    key_name: str
    batch_dim: int
    pieces: dict[int, int] | None
    flattened = False
    # The model may be parallelized after key_dropout, so it is examined at the first call.
    _unexamined: TensorParallelCheck | None = None

    @property
    def _who(self) -> str:
        return f"The keyed dropout {self.key_name!r}"

    def drop(self, input: Tensor, p: float, batch_dim: int, heads: int | None = None) -> Tensor:
        step, call_key = self.begin_call(input, batch_dim)
        x, samples = input, len(step.samples)
        if self.flattened and x.shape[batch_dim] > samples > 0 == x.shape[batch_dim] % samples:
            x = x.unflatten(batch_dim, (samples, -1))
        if batch_dim == x.ndim - 1:
            x = x.unsqueeze(-1)
        local, shard, rows = self.place(x, step, batch_dim, heads)
        output = drop_shard(local, shard, p, call_key, rows)
        output = like_dtensor(output, x) if is_dtensor(x) else output
        return output if x is input else output.reshape(input.shape)

    def begin_call(self, x: Tensor, batch_dim: int) -> tuple[Step, Key]:
        if x.is_nested or x.ndim <= batch_dim:
            raise ValueError(f"{self._who} needs a dense input with a dimension {batch_dim}.")
        if torch.jit.is_tracing() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):  # type: ignore[attr-defined, no-untyped-call]
            raise RuntimeError(
                f"{self._who} cannot be traced or captured in training mode: every replay would "
                "repeat this mask. Use torch.compile."
            )
        step, index = next_call(self.key_name)
        return step, key(self.seed, f"dropout:{self.key_name}", step.number, index)

    def place(
        self, x: Tensor, step: Step, batch_dim: int, heads: int | None
    ) -> tuple[Tensor, Shard, Tensor]:
        """The local tensor, where it lies in the whole one, and the ids of its rows."""
        if is_dtensor(x):
            local, shard = locate(self._who, x)
        else:
            local, shard = self._locate_pieces(x, self._pieces(step, heads), batch_dim)
        if x.shape[batch_dim] != len(step.samples):
            raise ValueError(
                f"{self._who} got shape {tuple(x.shape)}, whose dimension {batch_dim} should hold "
                f"the step's {len(step.samples)} samples. Correct the ids or key_dropout's "
                "batch_dim, or name this module in its flattened or its skip."
            )
        return local, shard, _row_ids(step.samples, shard, batch_dim, local.device)

    def _pieces(self, step: Step, heads: int | None) -> dict[int, int]:
        model = self._unexamined if heads is None else None
        if self.pieces is None and (
            splits_samples() or (model is not None and model.finds_tensor_parallelism(step))
        ):
            raise ValueError(
                f"{self._who} got a plain tensor under tensor or context parallelism, and cannot "
                "tell whether it is a shard. "
                f"Give key_dropout sharded={{{self.key_name!r}: {{dim: rank}}}} if it "
                f"is, or sharded={{{self.key_name!r}: {{}}}} if it is whole."
            )
        if heads is not None:
            return {1: heads} | (self.pieces or {})
        self._unexamined = None
        return self.pieces or {}

    def _locate_pieces(
        self, x: Tensor, pieces: dict[int, int], batch_dim: int
    ) -> tuple[Tensor, Shard]:
        if not pieces:
            return locate(self._who, x)
        offset = [0] * x.ndim
        for dim, piece in pieces.items():
            if not -x.ndim <= dim < x.ndim or dim % x.ndim == batch_dim:
                raise ValueError(
                    f"{self._who} is sharded along dimension {dim}, which must be one of its "
                    f"input's {x.ndim} and not the batch's."
                )
            offset[dim] = piece * x.shape[dim]
        reach = [first + size for first, size in zip(offset, x.shape, strict=True)]
        return locate(self._who, x, reach, offset)
