"""The kernels' FP8 cast, for callers that need neither the transposed codes nor the amax."""

from __future__ import annotations

from torch import Tensor

from fewbits.kernels import PackedMatrix, Scheme, cast_fp8


def cast_untransposed(x: Tensor, scheme: Scheme, scale: Tensor | None = None) -> PackedMatrix:
    packed = cast_fp8(x, scheme, scale=scale)[0]
    assert packed is not None
    return packed
