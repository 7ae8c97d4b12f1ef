"""A tensor of torch's whose memory is a ScalingTensor, so that autograd, DDP and the rest take it.

An operation runs on the decoded values. What it writes is rounded and stored again.
"""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _internals
from .._scales.dtypes import Dtypes as QType
from ._tensor import ScalingTensor, cast_afresh

aten = torch.ops.aten
S = TypeVar("S", bound="StoredScaled")
# Their schemas do not say what they write.
_COLLECTIVES = "c10d::allreduce_", "c10d::broadcast_"
_RESCALING = {aten.mul_.Tensor: ScalingTensor.mul_, aten.div_.Tensor: ScalingTensor.div_}


class StoredScaled(Tensor, ScalingTensor):  # type: ignore[misc]
    """``dtype`` is that of the values as operations read them, and ``value`` holds the codes.

    A view shares the codes and the scale. A copy or a pickle is an ordinary tensor.
    """

    _stored: ScalingTensor  # flat; this tensor's strides lead into it
    __torch_function__ = _internals.no_torch_function

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def _over(cls: type[S], stored: ScalingTensor, codes: Tensor, dtype: torch.dtype) -> S:
        self: S = _internals.wrapper_like(cls, codes, dtype)
        self._stored = stored
        return self

    @classmethod
    def _holding(cls: type[S], tensor: ScalingTensor, dtype: torch.dtype) -> S:
        """Takes over a tensor that nothing else uses."""
        tensor = tensor.contiguous()
        return cls._over(tensor.flatten(), tensor.value, dtype)

    @property
    def value(self) -> Tensor:  # type: ignore[override]
        return self._part_of(self._stored.value)

    @property
    def meta(self) -> Any:  # type: ignore[override]
        return self._stored.meta

    def _part_of(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """What ``Module.to`` assigns to. The values are copied, and the qtype stays."""
        if values.untyped_storage().nbytes() > values.nbytes:
            raise _refusal("become part of a larger buffer", "Use copy_")
        if values is not self:
            new = self._holding(cast_afresh(values.float(), self.qtype), values.dtype)
            Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
            self._stored = new._stored

    def float(self) -> Tensor:
        return self.to(torch.float32, copy=True)

    def copy_(self, src: Any, non_blocking: bool = False) -> Any:
        return super().copy_(src.float() if isinstance(src, ScalingTensor) else src, non_blocking)

    def cast_(self, qtype: QType) -> StoredScaled:
        self._stored.cast_(qtype)
        return self

    def data_ptr(self) -> int:
        raise _refusal("give the address of its values", "Call .float() first")

    def share_memory_(self) -> StoredScaled:
        raise _refusal("move to shared memory", "Use DDP")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, {self.qtype}, {self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().float().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().float()

    def _view(self, codes: Tensor) -> StoredScaled:
        return self._over(self._stored, codes, self.dtype)

    def _qtype_after(self, func: Any) -> QType:
        return self.qtype

    def _write(self, func: Any, values: Tensor) -> None:
        """All the values are rounded again, since the new ones may need another scale."""
        self._part_of(whole := self._stored.float()).copy_(values)
        rounded = cast_afresh(whole, qtype := self._qtype_after(func))
        self._stored.cast_(qtype).copy_(rounded)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first, name = kwargs or {}, args[0], func.name()
        is_collective = name.startswith("c10d::")
        if is_collective and name not in _COLLECTIVES:
            raise _refusal(f"take part in {name}", "Call .float() first")
        if func is aten.view.dtype or torch.Tag.inplace_view in func.tags:
            raise _refusal(f"run {name}", "Call .float() first")
        if isinstance(first, StoredScaled):
            if func.is_view:
                return _views(func, first, args[1:], kwargs)
            is_whole = first.numel() == first._stored.numel()
            if func in _RESCALING and is_whole and torch.as_tensor(args[1]).numel() == 1:
                _RESCALING[func](first._stored, args[1])
                return first
        written = first if is_collective else _internals.written_arguments(func, args, kwargs)
        return _run_decoded(func, args, kwargs, written)


def _views(func: Any, tensor: StoredScaled, rest: Any, kwargs: Any) -> Any:
    # In inference mode, operations that may copy, such as to() and reshape(), arrive whole.
    if (result := func.decompose(tensor, *rest, **kwargs)) is not NotImplemented:
        return result
    codes = func(tensor.value, *rest, **kwargs)
    with torch.inference_mode(tensor.is_inference()):
        return _internals.tree_map_only(Tensor, tensor._view, codes)


def _run_decoded(func: Any, args: Any, kwargs: Any, written: list[Any]) -> Any:
    targets = {id(tensor): tensor for tensor in written if isinstance(tensor, StoredScaled)}
    values = {key: ScalingTensor.float(tensor) for key, tensor in targets.items()}

    def decoded(tensor: StoredScaled) -> Tensor:
        if id(tensor) in values:
            return values[id(tensor)]
        exact = ScalingTensor.float(tensor)  # the codes may be finer than the dtype
        return exact if targets or func is aten._to_copy.default else exact.to(tensor.dtype)

    if func is aten._to_copy.default:
        kwargs = {"dtype": args[0].dtype} | kwargs
    args, kwargs = _internals.tree_map_only(StoredScaled, decoded, (args, kwargs))
    result = func(*args, **kwargs)
    if func.name() in _COLLECTIVES:
        result[1].wait()
    for key, tensor in targets.items():
        tensor._write(func, values[key])
    originals = {id(values[key]): tensor for key, tensor in targets.items()}
    return _internals.tree_map_only(Tensor, lambda out: originals.get(id(out), out), result)


def _refusal(action: str, way_out: str) -> RuntimeError:
    return RuntimeError(
        f"A ScalingParameter or its gradient holds scaled codes, so it cannot {action}. {way_out}, "
        "or leave weight_qtype out."
    )
