"""Shards a checkpoint's input over the tensor-parallel group until the backward pass."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .. import _internals
from .layout import group_along, rank_and_size
from .seeding import get_cuda_rng_tracker

_OPERATION = "checkpoint with distribute_saved_activations"
_SLICED = WeakTensorKeyDictionary()


def _bytes(flat: Tensor) -> Tensor:
    return flat.resolve_conj().contiguous().view(torch.uint8)


def _checksum(flat: Tensor) -> Tensor:
    data = _bytes(flat.clone() if flat.storage_offset() else flat)
    cut = data.numel() // 8 * 8
    return data[:cut].view(torch.int64).sum() + data[cut:].sum()


class _Entry(torch.autograd.Function):
    """Gives the function an alias of the input, and gathers the input before its gradient flows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: DistributedActivation) -> Tensor:
        ctx.activation = activation
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.activation.restore()
        ctx.activation.unused = None
        return gradient, None


class DistributedActivation:
    def __init__(self, x: object) -> None:
        if not isinstance(x, Tensor) or type(x.data) is not Tensor or x.layout != torch.strided:
            raise TypeError(
                f"{_OPERATION}: the first input must be a plain dense tensor, "
                f"not {type(x).__name__}."
            )
        if _internals.is_view(x):
            raise ValueError(
                f"{_OPERATION}: the first input is a view, whose base would keep the memory. "
                "Pass x.clone()."
            )
        if x in _SLICED:
            raise ValueError(
                f"{_OPERATION}: the first input holds only the slice that an earlier checkpoint "
                "left in it. Give each checkpoint its own x.clone()."
            )
        self.rank, self.ranks = rank_and_size("tp", _OPERATION)
        self.group = group_along("tp", _OPERATION) if self.ranks > 1 else None
        self.device, self.requires_grad = x.device, x.requires_grad
        self.like = torch.empty_like(x, device="meta")
        self.share = -(-x.numel() // self.ranks)
        self.gathered = False
        self.piece: Tensor | None = None
        # What restore() gathered, until the recomputation takes it.
        self.unused: Tensor | None = None
        # Weak, or each layer's gathered input would live until the whole graph is freed.
        self.original = weakref.ref(x)
        # Shares the input's version counter, but none of its memory.
        self.version_probe = x.detach()
        self.version_probe.data = x.new_empty(0)
        self.writes = _internals.in_place_writes(self.version_probe)

    def _require_unchanged(self) -> None:
        if _internals.in_place_writes(self.version_probe) != self.writes:
            raise RuntimeError(
                f"{_OPERATION}: the first input was modified in place, so the function cannot be "
                "recomputed. Modify a clone."
            )

    def whole(self) -> Tensor:
        if self.piece is None:
            entry: Tensor = _Entry.apply(self.original(), self)  # type: ignore[no-untyped-call]
            return entry
        self._require_unchanged()
        whole, self.unused = self.unused, None
        return (self.gather() if whole is None else whole).requires_grad_(self.requires_grad)

    def restore(self, *gradients: object) -> None:
        if not self.gathered and self.piece is not None:
            self.unused = self.gather()

    def distribute(self, outputs: object) -> None:
        self._require_unchanged()
        x = self.original()
        assert x is not None  # The caller's frame holds it.
        flat = x.detach().reshape(-1)
        self.checksum = None if self.group is None else _checksum(flat)
        ours = flat[self.rank * self.share : (self.rank + 1) * self.share]
        self.piece = ours.to(get_cuda_rng_tracker().device, copy=True)
        x.data = self.piece
        _SLICED[x] = True
        # Earlier operations may have saved the input, even if it needs no gradient from this one.
        for output in _internals.tree_leaves(outputs):
            if isinstance(output, Tensor) and output.grad_fn is not None:
                output.grad_fn.register_prehook(self.restore)

    @torch.no_grad()
    def gather(self) -> Tensor:
        """A collective, so whether it runs must not depend on what was garbage-collected."""
        flat = self.piece
        assert flat is not None
        if self.checksum is not None and self.share:
            padded = torch.cat([flat, flat.new_zeros(self.share - flat.numel())])
            pieces = padded.new_empty(self.ranks, self.share)
            dist.all_gather(list(_bytes(pieces)), _bytes(padded), self.group)
            flat = pieces.view(-1)[: self.like.numel()]
            if _checksum(flat).item() != self.checksum.item():
                raise RuntimeError(
                    f"{_OPERATION}: the first input differs between the tensor-parallel ranks, so "
                    "their slices do not make it up. Turn the flag off, as sequence parallelism "
                    "requires."
                )
        whole = torch.empty_like(self.like, device=self.device).copy_(flat.view(self.like.shape))
        x = self.original()
        if x is not None and not self.gathered:
            x.data = whole
            del _SLICED[x]
        self.gathered = True
        return whole
