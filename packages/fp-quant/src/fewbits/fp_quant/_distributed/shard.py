"""QuantizedShard: one rank's rows of a quantized parameter, inside FSDP2's DTensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fewbits.kernels import Scheme

from .._tensor.memory import make_wrapper
from .._tensor.ops import holds_same_values
from .._tensor.quantized import PACKED_OPS, PARTS, QuantizedTensor, swap_last
from .._tensor.read_only import Kwargs, ReadOnlyTensor, workaround
from .._tensor.rows import with_a_scale_for_each_row, with_shared_scales

aten = torch.ops.aten
_DELEGATED_TO_ROWS = (
    *(aten.detach.default, aten.alias.default, aten.clone.default),
    *(aten._to_copy.default, aten._pin_memory.default),
)


class Whole(NamedTuple):
    """The parameter that was sharded: its scheme, its first dimension, and among how many ranks."""

    scheme: Scheme
    length: int
    ranks: int
    # The global scales of each expert, if each has its own.
    runs: int = 1

    @property
    def share(self) -> int:
        """What each rank holds of the first dimension, with its padding."""
        return math.ceil(self.length / self.ranks)


def with_row_scales(source: Tensor, like: QuantizedTensor | None = None) -> Any:
    """Gives each quantized row its own scales, so that a shard can end at any row.

    Global scales that a cut would split are folded into fp32 scales, as are those ``like`` lacks.
    """
    rows = source._rows if isinstance(source, QuantizedShard) else source
    if not isinstance(rows, QuantizedTensor):
        return rows
    scale, folds = rows.packed.global_scale, False
    if scale is not None:
        is_uneven = scale.numel() > 1 and len(scale) % len(rows) > 0
        folds = is_uneven or (like is not None and like.scheme.scale is torch.float32)
    if rows.scheme.block[0] == 1 and not folds:
        return rows
    return rows._with(with_a_scale_for_each_row(rows.packed, as_fp32=folds))


class QuantizedShard(ReadOnlyTensor):
    """Stays packed through the aten ops that FSDP2, DTensor and checkpoints run on a shard.

    Any other read dequantizes. A rank without rows has no valid global scale, because neither
    FSDP2 nor a checkpoint copies anything to it, so the gathered weight takes the first rank's.
    """

    _rows: QuantizedTensor
    _whole: Whole

    def __new__(
        cls, rows: QuantizedTensor, whole: Whole, shape: Sequence[int] | None = None
    ) -> QuantizedShard:
        self = make_wrapper(
            cls, rows.shape if shape is None else shape, dtype=rows.dtype, device=rows.device
        )
        self._rows, self._whole = rows, whole
        return self

    def _values_for_reading(self) -> Tensor:
        return self._rows.dequantize().contiguous().view(self.shape)

    def _packed_rows(self, length: int) -> int:
        return length * math.prod(swap_last(self._rows.shape, self._rows._transposed)[1:-1])

    def _made_of(
        self, length: int, parts: Sequence[Tensor], dtype: torch.dtype | None = None
    ) -> QuantizedShard:
        like = self._rows
        shape = length, *like.shape[1:]
        layout = like.scheme._spec, shape, dtype or like.dtype, like._transposed
        return QuantizedShard(
            QuantizedTensor(*layout, *parts, activations=like.activations), self._whole
        )

    def _parts_and_steps(self) -> list[tuple[Tensor, int]]:
        """Each part, and its entries for one entry of the first dimension. A scalar has none."""
        rows = self._packed_rows(1)
        steps = dict(zip(PARTS, (rows, rows, self._whole.runs, 1), strict=True))
        parts = zip(self._rows.__tensor_flatten__()[0], self._rows._parts(), strict=True)
        return [(part, steps[name]) for name, part in parts]

    def cut(self, start: int, stop: int) -> QuantizedShard:
        parts = [p[start * n : stop * n] if p.ndim else p for p, n in self._parts_and_steps()]
        return self._made_of(stop - start, parts)

    def padded(self, length: int) -> QuantizedShard:
        """A copy, with rows of zeros at the end."""
        parts = []
        for part, step in self._parts_and_steps():
            if part.ndim:  # a vector holds global or input scales, which must not be zero
                padding = *(0, 0) * (part.ndim - 1), 0, length * step - len(part)
                parts.append(F.pad(part, padding, value=part.ndim == 1))
            else:
                parts.append(part.clone())
        return self._made_of(length, parts)

    def is_packed_like(self, source: Tensor) -> bool:
        return self._rows._can_hold(with_row_scales(source, self._rows))

    def can_take(self, source: Tensor) -> bool:
        has_no_values = self.is_meta or not self.numel()
        return has_no_values or self.is_packed_like(source) or holds_same_values(self._rows, source)

    def _packed_form(self) -> QuantizedTensor:
        """The rows, in the original scheme again if this rank has all of them."""
        rows, (scheme, length, *_) = self._rows, self._whole
        if len(rows) < length or rows.is_meta:
            return rows
        return rows._with(with_shared_scales(rows.packed, scheme, self._packed_rows(length)))

    # With more arguments than the mesh, FSDP2 insists that uneven shards have the logical shape.
    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], list[Tensor]]:
        length = self._whole.share
        shard = self if len(self) == length else self.padded(length)
        parts = [torch.atleast_1d(part) for part in shard._rows._parts()]
        # On one rank FSDP2 passes on only the first tensor.
        return (parts, []) if self._whole.ranks > 1 else (parts[:1], parts[1:])

    def _common_scale(self, scales: Tensor) -> Tensor:
        """Raises unless every rank that has rows has the same global or input scale."""
        with_rows = scales[: math.ceil(self._whole.length / self._whole.share)]
        if (with_rows != with_rows[0]).any():
            raise RuntimeError(
                "fully_shard: the ranks quantized different weights, so their "
                f"{self._whole.scheme} shards do not fit together. Seed them alike or load the "
                "same weights, or call dequantize_model() to keep each rank's rows."
            )
        return scales[0]

    def fsdp_post_all_gather(
        self, gathered: Sequence[Tensor], kept: list[Tensor], dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, list[Tensor]] | None:
        """The weight is a view of what was gathered, which FSDP2 frees and fills again."""
        if out is None:
            whole = *gathered, *map(Tensor.clone, kept)
            pairs = zip(whole, self._rows._parts(), strict=True)
            parts = [part if own.ndim else self._common_scale(part) for part, own in pairs]
            padded = self._made_of(len(parts[0]) // self._packed_rows(1), parts, dtype)
            return padded.cut(0, self._whole.length), []
        for part, value in zip(out._parts()[1:], kept, strict=False):
            part.data.copy_(value.view_as(part))  # autograd has saved it, and would see a change
        return None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func is torch.as_strided and args[1:] == (args[0]._rows.shape, args[0].stride()):
            return args[0]._rows  # FSDP2 makes the gathered parameter from this
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def _run(cls, func: Any, args: Any, kwargs: Kwargs) -> Any:
        shard = args[0] if args else None
        result = workaround(func, *args, **kwargs)
        if result is NotImplemented and isinstance(shard, QuantizedShard):
            if func in _DELEGATED_TO_ROWS:
                rows = PACKED_OPS[func](shard._rows, *args[1:], **kwargs)
                result = rows if rows is NotImplemented else cls(rows, shard._whole, shard.shape)
            elif shard.shape == shard._rows.shape and func in _HANDLERS:
                result = _HANDLERS[func](*args, **kwargs)
            else:  # inference mode delivers composite ops whole
                result = func.decompose(*args, **kwargs)
        return super()._run(func, args, kwargs) if result is NotImplemented else result

    def __tensor_flatten__(self) -> tuple[list[str], Whole]:
        return ["_rows"], self._whole

    @staticmethod
    def __tensor_unflatten__(inner: Any, whole: Whole, shape: Any, strides: Any) -> QuantizedShard:
        return QuantizedShard(inner["_rows"], whole, shape)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._packed_form().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedShard({self._rows!r})"


def _slice(
    shard: QuantizedShard, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    start, end, _ = slice(start, end).indices(shard.shape[dim])
    if step == 1 and end - start == shard.shape[dim]:
        return shard.cut(0, len(shard))
    return NotImplemented if step != 1 or dim % shard.ndim else shard.cut(start, max(start, end))


def _view(shard: QuantizedShard, size: list[int]) -> Any:
    """FSDP2 keeps a flat view, which must not hold the dequantized values."""
    shape = torch.empty(shard.shape, device="meta").view(size).shape
    return QuantizedShard(shard._rows, shard._whole, shape)


def _new_zeros(shard: QuantizedShard, size: Sequence[int], **options: Any) -> Any:
    if tuple(size[1:]) != shard.shape[1:] or options.get("dtype") not in (None, shard.dtype):
        return NotImplemented
    zeros, device = shard.cut(0, 0), options.get("device") or shard.device
    moved = zeros._rows._map(lambda part: torch.ones_like(part, device=device))
    return QuantizedShard(moved, shard._whole).padded(size[0])


def _new_empty(shard: QuantizedShard, size: Sequence[int], **options: Any) -> Any:
    """``async_save`` stages a shard by putting its attributes on an empty twin on the CPU."""
    is_twin = tuple(size) == shard.shape and options.get("device") is not None
    return _new_zeros(shard, size, **options) if is_twin else NotImplemented


def _copy(shard: QuantizedShard, source: Tensor, non_blocking: bool = False) -> QuantizedShard:
    theirs = with_row_scales(source, shard._rows)
    if shard.is_packed_like(theirs):
        for to, part in zip(shard._rows._parts(), theirs._parts(), strict=True):
            to.copy_(part if to.ndim else part.squeeze(), non_blocking=non_blocking)
    elif not shard.can_take(source):
        found = getattr(theirs, "scheme", source.dtype)
        raise RuntimeError(
            f"copy_: a sharded {shard._whole.scheme} weight takes rows packed like its own, or the "
            f"values that it has already, not other {found} values. Load these weights before "
            "fully_shard, or call dequantize_model() first."
        )
    return shard


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.slice.Tensor: _slice,
    aten.view.default: _view,
    aten.new_zeros.default: _new_zeros,
    aten.new_empty.default: _new_empty,
    aten.empty_like.default: lambda shard, **options: _new_zeros(shard, shard.shape, **options),
    aten.copy_.default: _copy,
    aten.is_pinned.default: lambda shard, *_: shard._rows.is_pinned(),
}
