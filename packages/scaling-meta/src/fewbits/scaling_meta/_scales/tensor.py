"""ScalingTensor: low-precision values together with their scale."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fewbits.kernels import Scheme, decode

from .._casts import cast_untransposed
from .compute import compute_scale
from .dtypes import FORMATS, Dtypes, largest_value
from .meta import ScalingMeta


def amax_of(x: Tensor) -> Tensor:
    return x.detach().abs().amax() if x.numel() else x.new_zeros(())


def scaled_values(x: Tensor, qtype: Dtypes, scale: Tensor) -> Tensor:
    x, scale = x.detach(), scale.to(x.device)
    if qtype in FORMATS:
        scheme = Scheme(FORMATS[qtype], (None, None))
        rows = x.reshape(math.prod(x.shape[:-1]), math.prod(x.shape[-1:]))
        return cast_untransposed(rows, scheme, scale).codes.view(x.shape)
    limit = largest_value(qtype)
    return ((x.float() * scale).clamp(-limit, limit) + (x - x)).to(qtype.value)


def unscaled_values(value: Tensor, qtype: Dtypes, scale_inv: Tensor) -> Tensor:
    fmt = FORMATS.get(qtype)
    values = value.float() if fmt is None else decode(value.view(torch.uint8), fmt)
    return values * scale_inv.to(value.device)


class ScalingTensor:
    """Stands for ``value * meta.scale_inv``. FP8 codes are uint8, or of torch's float8 type."""

    def __init__(self, value: Tensor, meta: ScalingMeta) -> None:
        if not (isinstance(value, Tensor) and isinstance(meta, ScalingMeta)):
            raise TypeError(
                f"ScalingTensor: takes a tensor and a ScalingMeta, not {type(value).__name__} and "
                f"{type(meta).__name__}."
            )
        is_code = value.dtype == torch.uint8 and meta.qtype in FORMATS
        if value.dtype != meta.qtype.value and not is_code:
            raise TypeError(
                f"ScalingTensor: {value.dtype} does not hold codes of {meta.qtype}. To round "
                "values, use ScalingTensor.cast."
            )
        self.value, self.meta = value, meta

    @classmethod
    def cast(cls, x: Tensor, meta: ScalingMeta) -> ScalingTensor:
        """Rounds ``x`` by the meta's scale, or by its own if the meta has no history yet.

        Finite values saturate, and the others become NaN. The meta observes ``x``; the result
        holds a copy of it, so that later updates do not change its values.
        """
        own, amax = meta.clone(), amax_of(x)
        if not own.amax_counter:
            own.scale = compute_scale(amax, own.scale, own.qtype, margin=own.margin)
        own.scale_inv = own.scale.reciprocal()
        value = scaled_values(x, meta.qtype, own.scale)
        meta.observe(amax)
        return cls(value, own)

    @property
    def qtype(self) -> Dtypes:
        return self.meta.qtype

    @property
    def shape(self) -> torch.Size:
        return self.value.shape

    @property
    def device(self) -> torch.device:
        return self.value.device

    def float(self) -> Tensor:
        return unscaled_values(self.value, self.qtype, self.meta.scale_inv)

    def half(self) -> Tensor:
        return self.float().half()

    def bfloat16(self) -> Tensor:
        return self.float().bfloat16()

    def __repr__(self) -> str:
        return f"ScalingTensor(shape={tuple(self.shape)}, meta={self.meta})"
