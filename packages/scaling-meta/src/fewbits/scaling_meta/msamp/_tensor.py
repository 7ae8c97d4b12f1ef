"""ScalingTensor with MS-AMP's methods, and the methods that MS-AMP adds to torch's tensors."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .. import _internals
from .._scales import meta as our_meta
from .._scales import tensor as ours
from .._scales.dtypes import FORMATS
from .._scales.dtypes import Dtypes as QType
from ._dtypes import Dtypes
from ._meta import ScalingMeta, cast_by, copy_of, is_managed, require_fp8, scale_for

# What the values answer for the whole.
_ATTRIBUTES = {
    *("data_ptr", "dim", "dtype", "ndim", "nelement", "numel", "size"),
    *("is_complex", "is_contiguous", "is_cuda", "is_leaf", "is_meta", "is_sparse"),
}


class ScalingTensor(ours.ScalingTensor):
    """Stands for ``value * meta.scale_inv``, and takes no part in autograd.

    A meta that is registered or in a module is copied, because its scale will move on.
    """

    grad: Any = None

    def __init__(self, value: Tensor, meta: our_meta.ScalingMeta) -> None:
        super().__init__(value, meta)
        self.value = value.view(Dtypes.get_dtype_from_qtype(meta.qtype))
        if is_managed(meta):
            self.meta = copy_of(meta)

    def __getattr__(self, name: str) -> Any:
        if name not in _ATTRIBUTES:
            raise AttributeError(f"A ScalingTensor has no {name!r}. Call .float() first.")
        return getattr(self.value, name)

    def __len__(self) -> int:
        return len(self.value)

    def type(self) -> str:
        return f"{type(self).__module__}.{type(self).__qualname__}"

    def is_floating_point(self) -> bool:
        """False, so that ``Module.half`` and the like pass it by."""
        return False

    def cast(self, qtype: QType) -> ScalingTensor:  # type: ignore[override]
        return self if qtype == self.qtype else cast_afresh(self.float(), qtype)

    def cast_(self, qtype: QType) -> ScalingTensor:
        vars(self).update(vars(self.cast(qtype)))
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Given a dtype, the decoded tensor. Given only a device, a ``ScalingTensor`` there."""
        given = *args, kwargs.get("dtype")
        dtypes = [a if isinstance(a, torch.dtype) else getattr(a, "dtype", None) for a in given]
        match list(filter(None, dtypes)):
            case []:
                return self._with(self.value.to(*args, **kwargs))
            case [torch.float32 | torch.float16 | torch.bfloat16]:
                return self.float().to(*args, **kwargs)
            case others:
                raise TypeError(f"to: takes one of float32, float16 and bfloat16, not {others}.")

    def cpu(self) -> ScalingTensor:
        return self._with(self.value.cpu())

    def cuda(self) -> ScalingTensor:
        return self._with(self.value.cuda())

    def _with(self, value: Tensor) -> ScalingTensor:
        """A view shares the scale too, so that it follows ``mul_``."""
        is_view = value.untyped_storage() is self.value.untyped_storage()
        return ScalingTensor(value, self.meta if is_view else copy_of(self.meta))

    def detach(self) -> ScalingTensor:
        return self._with(self.value)

    data = property(detach)

    def clone(self) -> ScalingTensor:
        return self._with(self.value.clone())

    def contiguous(self) -> ScalingTensor:
        return self._with(self.value.contiguous())

    def flatten(self) -> ScalingTensor:
        return self._with(self.value.flatten())

    def t(self) -> ScalingTensor:
        return self._with(self.value.t())

    def fp8_transpose(self) -> ScalingTensor:
        require_fp8("fp8_transpose", self.qtype)
        return self._with(self.value.t().clone(memory_format=torch.contiguous_format))

    def abs(self) -> ScalingTensor:
        result = self._with(self.value & 0x7F if self.qtype in FORMATS else self.value.abs())
        result.meta.scale_inv.abs_()
        return result

    def min(self) -> Tensor:
        return self.float().min()

    def max(self) -> Tensor:
        return self.float().max()

    def isnan(self) -> Tensor:
        return self.float().isnan()

    def has_inf_or_nan(self) -> bool:
        return not self.float().isfinite().all()

    def mul_(self, other: Tensor | Real) -> ScalingTensor:
        """Multiplies by one number. Only ``scale_inv`` changes, so no code is rounded again."""
        self.meta.scale_inv.mul_(self._one_number("mul_", other))
        return self

    def div_(self, other: Tensor | Real) -> ScalingTensor:
        self.meta.scale_inv.div_(self._one_number("div_", other))
        return self

    def _one_number(self, operation: str, other: Any) -> Any:
        if not isinstance(other, Tensor):
            return other
        if other.numel() != 1:
            raise ValueError(f"{operation}: takes one number, not {other.numel()}.")
        return other.detach().reshape(()).to(self.meta.scale_inv.device)

    def zero_(self) -> ScalingTensor:
        self.value.zero_()
        self.meta.scale_inv.nan_to_num_(1.0, 1.0, 1.0)
        return self

    def copy_(self, src: ScalingTensor) -> ScalingTensor:
        if not isinstance(src, ScalingTensor) or src.qtype != self.qtype:
            raise TypeError(f"copy_: takes a ScalingTensor of {self.qtype}, not {src!r:.80}.")
        self.value.copy_(src.value)
        self.meta.scale, self.meta.scale_inv = src.meta.scale, src.meta.scale_inv
        self.meta.amax[0] = src.meta.amax[0]
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is _internals.check_and_unscale_:
            return _check_and_unscale_(*args, **kwargs or {})
        if func is torch.is_floating_point:
            return False
        if func in (torch.zeros_like, torch.ones_like):
            return func(args[0].value, *args[1:], **kwargs or {})
        return NotImplemented


def _check_and_unscale_(grads: list[Any], found_inf: Tensor, inv_scale: Tensor) -> None:
    """What ``GradScaler`` calls."""
    for grad in grads:
        is_scaled = isinstance(grad, ScalingTensor)
        _internals.check_and_unscale_([grad.float() if is_scaled else grad], found_inf, inv_scale)
        if is_scaled:
            grad.mul_(inv_scale)


def cast(
    x: Tensor, qtype: QType, meta: our_meta.ScalingMeta | None = None, sync: bool = False
) -> ScalingTensor:
    if meta is None:
        return cast_afresh(x, qtype, sync)
    if meta.qtype != qtype:
        raise TypeError(f"cast: the meta is for {meta.qtype}, not for {qtype}.")
    # With a copy, the meta's next cast does not change what this one stands for.
    return ScalingTensor(cast_by(x, meta, sync), copy_of(meta))


def cast_afresh(x: Tensor, qtype: QType, sync: bool = False) -> ScalingTensor:
    """A new meta has no earlier scale, so this one is always scaled in time."""
    meta = ScalingMeta(qtype)
    meta.scale = scale_for(ours.amax_of(x), qtype)
    return ScalingTensor(cast_by(x, meta, sync), meta)


def fused_cast_transpose(
    x: Tensor, qtype: QType, meta: our_meta.ScalingMeta | None = None, sync: bool = False
) -> tuple[ScalingTensor, ScalingTensor]:
    require_fp8("fused_cast_transpose", qtype)
    straight = cast(x, qtype, meta, sync)
    return straight, straight.fp8_transpose()


def patch_torch() -> None:
    """Adds the names that MS-AMP adds when it is imported, and replaces nothing.

    They are ``Tensor.cast(qtype, meta=None, sync=False)``, ``Tensor.fused_cast_transpose``,
    ``torch.fp8e4m3`` and ``torch.fp8e5m2``.
    """
    for method in cast, fused_cast_transpose:
        setattr(Tensor, method.__name__, method)
    for name, qtype in ("fp8e4m3", QType.kfloat8_e4m3), ("fp8e5m2", QType.kfloat8_e5m2):
        setattr(torch, name, Dtypes.qtype_to_dtype[qtype])
