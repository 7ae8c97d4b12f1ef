"""MS-AMP's ScalingMeta, and the casts that keep their scale in one."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._distributed.ranks import maximum_over, require_group
from .._scales import meta as ours
from .._scales.compute import compute_scale, is_usable, power_of_two_scale, require_margin
from .._scales.dtypes import FORMATS, require_qtype
from .._scales.dtypes import Dtypes as QType
from .._scales.tensor import ScalingTensor, amax_of, scaled_values


class ScalingMeta(ours.ScalingMeta):
    """Ours, with MS-AMP's arguments, which are copied. ``sync=True`` spans ``group``."""

    in_time_scaling: ClassVar[bool] = True

    def __init__(
        self,
        qtype: QType,
        scale: Tensor | None = None,
        scale_inv: Tensor | None = None,
        amax: Tensor | None = None,
        window_size: int = 1,
        group: Any = None,
    ) -> None:
        require_group("ScalingMeta", group)
        super().__init__(qtype, window_size=window_size)
        self.group = group
        for name, value in ("scale", scale), ("scale_inv", scale_inv), ("amax", amax):
            if value is not None:
                setattr(self, name, value)

    @staticmethod
    def compute_scaling_factor(amax: Tensor, scale: Tensor, fp_max: float, margin: int) -> Tensor:
        """``compute_scale``, for a format whose largest value is ``fp_max``."""
        require_margin("compute_scaling_factor", margin)
        amax, (mantissa, exponent) = amax.float(), math.frexp(fp_max)
        fitting = power_of_two_scale(amax, mantissa, exponent - margin)
        return torch.where(is_usable(amax), fitting, scale)

    def is_warmup(self) -> bool:
        return bool(self.amax_counter < self.window_size)

    def is_in_time_scaling(self) -> bool:
        """Whether a cast takes its scale from its own values, and not from earlier ones."""
        warms_up = self.window_size == 1 or ScalingMeta.is_warmup(self)
        return ScalingMeta.in_time_scaling and warms_up

    @staticmethod
    @contextlib.contextmanager
    def in_time_scaling_context(enabled: bool) -> Iterator[None]:
        before, ScalingMeta.in_time_scaling = ScalingMeta.in_time_scaling, enabled
        try:
            yield
        finally:
            ScalingMeta.in_time_scaling = before

    def reset_scaling_factor(self, qtype: QType | None = None) -> None:
        self.scale = scale_for(self.amax[0], qtype or self.qtype, self.scale, self.margin)

    def clone(self) -> ScalingMeta:
        return copy_of(self)


def copy_of(meta: ours.ScalingMeta) -> ScalingMeta:
    group = getattr(meta, "group", None)
    twin = ScalingMeta(meta.qtype, meta.scale, meta.scale_inv, meta.amax, meta.window_size, group)
    twin.margin, twin.amax_counter = meta.margin, meta.amax_counter
    return twin


def is_managed(meta: ours.ScalingMeta) -> bool:
    """Whether a module stores the meta, or updates keep its history."""
    return meta._table is not None or bool(meta._prefix)


def scale_for(amax: Tensor, qtype: QType, previous: Tensor | float = 1, margin: int = 0) -> Tensor:
    """The qtypes that have fp32's range are not scaled."""
    if qtype in (QType.kfloat32, QType.kbfloat16):
        return amax.new_ones((), dtype=torch.float32)
    return compute_scale(amax, previous, qtype, margin=margin)


def cast_by(x: Tensor, meta: Any, sync: bool) -> Tensor:
    """Leaves in the meta the scale that it used. Any of our metas will do, such as a layer's."""
    amax = amax_of(x).float()
    if sync and dist.is_initialized():
        amax = maximum_over(amax, [getattr(meta, "group", None)])
    if sync or ScalingMeta.is_in_time_scaling(meta):
        meta.scale = scale_for(amax, meta.qtype, meta.scale, meta.margin)
    meta.scale_inv = meta.scale.reciprocal()
    if is_managed(meta):
        meta.observe(amax)
    else:
        meta.amax[0] = amax
    return scaled_values(x, meta.qtype, meta.scale)


def require_fp8(operation: str, qtype: QType, wanted: bool = True) -> None:
    if (qtype in FORMATS) != wanted:
        raise TypeError(f"{operation}: the qtype must {'' if wanted else 'not '}be FP8: {qtype}.")


def _decoded(operation: str, value: Tensor, meta: ours.ScalingMeta, otype: QType) -> Tensor:
    require_qtype(operation, otype)
    require_fp8(operation, otype, False)
    return ScalingTensor(value, meta).float().to(otype.value)


class TypeCast:
    """Casts between values and scaled codes. Finite values saturate, and the others become NaN.

    With ``sync``, the scale fits the largest value of all ranks.
    """

    @staticmethod
    def cast_to_fp8(
        input: Tensor, meta: ours.ScalingMeta, sync: bool = False, fuse_transpose: bool = False
    ) -> Any:
        """The uint8 codes, and with ``fuse_transpose`` also those of the transposed matrix."""
        require_fp8("cast_to_fp8", meta.qtype)
        codes = cast_by(input, meta, sync)
        return (codes, codes.t().contiguous()) if fuse_transpose else codes

    @staticmethod
    def cast_to_fp16(input: Tensor, meta: ours.ScalingMeta, sync: bool = False) -> Tensor:
        """Also for a meta of ``kbfloat16`` or ``kfloat32``."""
        require_fp8("cast_to_fp16", meta.qtype, False)
        return cast_by(input, meta, sync)

    @staticmethod
    def cast_from_fp8(input: Tensor, meta: ours.ScalingMeta, otype: QType) -> Tensor:
        return _decoded("cast_from_fp8", input, meta, otype)

    @staticmethod
    def cast_from_fp16(input: Tensor, meta: ours.ScalingMeta, otype: QType) -> Tensor:
        return _decoded("cast_from_fp16", input, meta, otype)

    cast_from_fp32 = cast_from_fp16
