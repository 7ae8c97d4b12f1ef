"""The aten ops that a QuantizedTensor runs without dequantizing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fewbits.kernels import PackedMatrix, Scheme

from .matmul import fused_matmul, grouped_matmul, rounded_input
from .quantized import LOGICAL_DTYPES, PACKED_OPS, QuantizedTensor, swap_last, wrap
from .read_only import ReadOnlyTensor
from .rows import with_a_scale_for_each_row

aten = torch.ops.aten
Handler = TypeVar("Handler", bound=Callable[..., Any])


def _implements(*ops: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        PACKED_OPS.update(dict.fromkeys(ops, handler))
        return handler

    return register


# Inference mode delivers composite ops whole. Decomposing them reaches the handlers below, and
# tells a view from a copy for those that can be either.
for _op in (
    *(aten.linear.default, aten.matmul.default, aten.to.dtype, aten.to.device, aten.to.other),
    *(aten.to.dtype_layout, aten.type_as.default, aten.contiguous.default, aten.reshape.default),
    *(aten.flatten.using_ints, aten.numpy_T.default, aten.mT.default, aten.chunk.default),
    aten.pin_memory.default,
):
    PACKED_OPS[_op] = _op.decompose


@_implements(aten.detach.default, aten.alias.default)
def _alias(tensor: QuantizedTensor) -> QuantizedTensor:
    # The very same parts, so that all aliases share their version counters.
    return tensor._map(lambda part: part)


@_implements(aten.clone.default)
def _clone(tensor: QuantizedTensor, memory_format: Any = None) -> Any:
    if memory_format not in (None, torch.preserve_format) and not tensor.is_contiguous(
        memory_format=memory_format
    ):
        return NotImplemented
    return tensor._map(Tensor.clone)


@_implements(aten._to_copy.default)
def _to_copy(
    tensor: QuantizedTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    **_: Any,
) -> Any:
    if dtype is not None and dtype not in LOGICAL_DTYPES:
        return NotImplemented
    return tensor._map(lambda part: part.to(device, non_blocking=non_blocking, copy=True), dtype)


@_implements(aten._pin_memory.default)
def _pin(tensor: QuantizedTensor, *_: Any) -> QuantizedTensor:
    return tensor._map(aten._pin_memory.default)


@_implements(aten.is_pinned.default)
def _is_pinned(tensor: QuantizedTensor, *_: Any) -> bool:
    return all(part.is_pinned() or not part.numel() for part in tensor._parts())


@_implements(aten.record_stream.default)
def _record_stream(tensor: QuantizedTensor, stream: Any) -> None:
    for part in tensor._parts():
        aten.record_stream.default(part, stream)


def _rounds_alike(first: QuantizedTensor, second: QuantizedTensor) -> bool:
    mine, theirs = first.input_scale, second.input_scale
    if mine is None or theirs is None:
        return first.activations == second.activations and mine is theirs
    return first.activations == second.activations and bool((mine == theirs.to(mine.device)).all())


def holds_same_values(tensor: QuantizedTensor, other: Tensor) -> bool:
    if tensor.is_meta or other.is_meta:
        return False
    other = other._packed_form() if isinstance(other, ReadOnlyTensor) else other
    if isinstance(other, QuantizedTensor) and not (
        other.shape == tensor.shape and _rounds_alike(tensor, other)
    ):
        return False
    return torch.equal(tensor.dequantize(), other.to(tensor.device, tensor.dtype))


@_implements(aten.copy_.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    source = source._packed_form() if isinstance(source, ReadOnlyTensor) else source
    if not (isinstance(target, QuantizedTensor) and isinstance(source, QuantizedTensor)):
        return NotImplemented
    is_alike = target._can_hold(source)
    is_part = target._codes.nbytes < target._codes.untyped_storage().nbytes()
    if (is_part or not is_alike) and holds_same_values(target, source):
        return target  # a distributed checkpoint of the same frozen weight, piece by piece
    if not is_alike:
        raise RuntimeError(
            "copy_: quantized tensors must agree in (scheme, shape, transposed) and in their "
            f"activations, but the target is {target._packing()} and the source is "
            f"{source._packing()}. Quantize them alike, or load with assign=True."
        )
    if is_part:
        return NotImplemented  # it shares its scales with the rest
    for to, part in zip(target._parts(), source._parts(), strict=True):
        to.copy_(part if to.ndim else part.squeeze(), non_blocking=non_blocking)
        torch.autograd.graph.increment_version(to)  # so that a pending backward pass notices
    return target


@_implements(aten.t.default, aten.transpose.int)
def _transpose(tensor: QuantizedTensor, first: int = -2, second: int = -1) -> Any:
    rank = tensor.ndim
    if rank < 2 or {first % rank, second % rank} != {rank - 2, rank - 1}:
        return NotImplemented
    layout = swap_last(tensor.shape), tensor.dtype, not tensor._transposed
    return wrap(tensor.packed, *layout, **tensor._rounding)


@_implements(aten.permute.default)
def _permute(tensor: QuantizedTensor, dims: list[int]) -> Any:
    swapped = tensor.ndim >= 2 and tuple(dims) == swap_last(range(tensor.ndim))
    return _transpose(tensor) if swapped else NotImplemented


def _slice_first_dim(tensor: QuantizedTensor, dim: int, start: int, stop: int, shape: Any) -> Any:
    """Entries start to stop of the first dimension, if that dimension counts packed rows."""
    if tensor.ndim < 2 + tensor._transposed or dim % tensor.ndim or stop <= start:
        return NotImplemented
    rows = math.prod(swap_last(tensor.shape, tensor._transposed)[1:-1])
    packed = tensor.packed.slice_rows(start * rows, stop * rows)
    rounding, scale = tensor._rounding, tensor.input_scale
    if scale is not None and scale.ndim:
        rounding["input_scale"] = scale[start] if stop == start + 1 else scale[start:stop]
    return wrap(packed, shape, tensor.dtype, tensor._transposed, **rounding)


def _all_packed(parts: list[Any]) -> Any:
    return NotImplemented if any(part is NotImplemented for part in parts) else parts


@_implements(aten.select.int)
def _select(tensor: QuantizedTensor, dim: int, index: int) -> Any:
    """Selecting one expert from a stack keeps it packed."""
    if tensor.ndim < 2 or not -tensor.shape[0] <= index < tensor.shape[0]:
        return NotImplemented
    index %= tensor.shape[0]
    return _slice_first_dim(tensor, dim, index, index + 1, tensor.shape[1:])


@_implements(aten.unbind.int)
def _unbind(tensor: QuantizedTensor, dim: int = 0) -> Any:
    return _all_packed([_select(tensor, dim, index) for index in range(tensor.shape[dim])])


@_implements(aten.slice.Tensor)
def _slice(
    tensor: QuantizedTensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Any:
    if step != 1 or tensor.ndim < 2:
        return NotImplemented
    start, end, _ = slice(start, end).indices(tensor.shape[0])
    return _slice_first_dim(tensor, dim, start, end, (end - start, *tensor.shape[1:]))


@_implements(aten.split.Tensor, aten.split_with_sizes.default)
def _split(tensor: QuantizedTensor, sizes: int | list[int], dim: int = 0) -> Any:
    """Chunks of rows stay packed, as FSDP2's shards and a fused QKV projection need."""
    parts, start = [], 0
    for shape in torch.empty(tensor.shape, device="meta").split(sizes, dim):
        parts.append(_slice_first_dim(tensor, dim, start, start + len(shape), shape.shape))
        start += len(shape)
    return _all_packed(parts)


def _is_lookup(table: Tensor, ids: Tensor | None) -> bool:
    is_table = isinstance(table, QuantizedTensor) and table.ndim == 2 and not table._transposed
    return is_table and ids is not None and ids.dtype in (torch.int32, torch.int64)


@_implements(aten.embedding.default)
def _embedding(table: QuantizedTensor, ids: Tensor, *_: Any, **__: Any) -> Any:
    """Decodes only the rows asked for. The other arguments concern the table's gradient."""
    if not _is_lookup(table, ids):
        return NotImplemented
    scheme, cols, codes, scales, global_scale = table.packed
    rows, (height, width) = ids.reshape(-1), scheme.block
    codes, has_runs = codes.index_select(0, rows), global_scale is not None and global_scale.ndim
    if global_scale is not None and has_runs:
        global_scale = global_scale.index_select(0, rows // (len(table) // len(global_scale)))
    if height != 1:
        scheme = Scheme(scheme.element, (1, width), scheme.scale)
        rows = torch.zeros_like(rows) if height is None else rows // height
    packed = PackedMatrix(scheme, cols, codes, scales.index_select(0, rows), global_scale)
    if has_runs:  # kernels would take these rows one at a time
        packed = with_a_scale_for_each_row(packed, as_fp32=True)
    return wrap(packed, (*ids.shape, cols), table.dtype).dequantize()


@_implements(aten.index_select.default)
def _index_select(table: QuantizedTensor, dim: int, ids: Tensor) -> Any:
    return _embedding(table, ids) if dim in (0, -2) and ids.ndim == 1 else NotImplemented


@_implements(aten.index.Tensor)
def _index(table: QuantizedTensor, indices: list[Any]) -> Any:
    if len(indices) != 1 or not _is_lookup(table, ids := indices[0]):
        return NotImplemented
    return _embedding(table, torch.where(ids < 0, ids + table.shape[0], ids).to(table.device))


def _unfused(op: Any, *operands: Any, **options: Any) -> Any:
    """The op on dequantized values. Its last two operands are the input and the weight."""
    *others, x, weight = operands
    if isinstance(weight, QuantizedTensor) and weight.activations:
        scale = weight.input_scale
        if scale is not None and scale.ndim:
            pairs = zip(x, weight.unbind(), strict=True)
            x = torch.stack([rounded_input(*pair, inner_is_last=False) for pair in pairs])
        else:
            x = rounded_input(x, weight, inner_is_last=False)
        return op(*others, x, weight.dequantize(), **options)
    return NotImplemented


@_implements(aten.mm.default)
def _mm(x: Tensor, weight: Tensor) -> Any:
    out = fused_matmul(x, weight, None, inner_is_last=False) if x.ndim == 2 else None
    return _unfused(torch.mm, x, weight) if out is None else out


@_implements(aten.addmm.default)
def _addmm(bias: Tensor, x: Tensor, weight: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    is_plain = beta == 1 and alpha == 1 and x.ndim == 2
    out = fused_matmul(x, weight, bias, inner_is_last=False) if is_plain else None
    return _unfused(torch.addmm, bias, x, weight, beta=beta, alpha=alpha) if out is None else out


@_implements(aten.bmm.default)
def _bmm(x: Tensor, weight: Tensor) -> Any:
    if not (x.ndim == weight.ndim == 3 and x.shape[0] == weight.shape[0]):
        return NotImplemented
    experts = torch.arange(x.shape[0], device=x.device)[:, None].expand(x.shape[:2])
    out = grouped_matmul(x, weight, experts, inner_is_last=False)
    return _unfused(torch.bmm, x, weight) if out is None else out


def _grouped_mm(x: Tensor, weight: Tensor, offs: Any = None, *extras: Any, **options: Any) -> Any:
    """Each expert takes the rows up to its offset; one with no rows costs nothing."""
    plain = all(extra is None for extra in (*extras, *options.values()))
    if not (plain and x.ndim == 2 and offs is not None and offs.shape == weight.shape[:1]):
        return NotImplemented
    rows = torch.arange(x.shape[0], dtype=offs.dtype, device=x.device)
    experts = torch.searchsorted(offs, rows, right=True)
    out = grouped_matmul(x, weight, experts, inner_is_last=False)
    return NotImplemented if out is None else out


if hasattr(aten, "_grouped_mm"):  # from torch 2.8
    PACKED_OPS[aten._grouped_mm.default] = _grouped_mm
