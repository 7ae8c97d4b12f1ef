"""The arguments that a back end gets for an FP8 or FP4 cast and for an AdamW step."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._packed import PackedMatrix
from .._scheme import Scheme

# As in _include/cast.h.
TILE = 128
# Blocks that the cast measures itself, and blocks whose scale or amax it must be given.
MEASURED_BLOCKS = (1, 32), (1, TILE), (TILE, TILE)
EACH_ROW, WHOLE = (1, None), (None, None)
# As in _include/fp4.h.
HADAMARD = 16


class Cast(NamedTuple):
    """``given`` is one scale, one amax, or the amax of each row and then of each column."""

    scheme: Scheme
    given: Tensor | None
    given_is_scale: bool
    straight: PackedMatrix | None
    transposed: PackedMatrix | None


class Fp4Cast(NamedTuple):
    transposed: bool
    hadamard: bool
    amax: Tensor | None  # for a global scale
    key: Tensor | None  # for stochastic rounding
    origin: tuple[int, int]


class AdamStep(NamedTuple):
    """The struct of _include/adamw.h, whose ``noise_start`` the kernels fill in."""

    l2: float  # the weight decay that is added to the gradient
    decay: float  # the parameter's multiplier for decoupled weight decay
    beta1: float
    rest1: float  # 1 - beta1; it and l2 are negated to maximize
    beta2: float
    rest2: float  # 1 - beta2
    correction2: float
    eps: float
    step_size: float

    def pack(self) -> bytes:
        return struct.pack("=9f4x", *self)

    def in_fp32(self) -> AdamStep:
        return AdamStep(*struct.unpack("=9f4x", self.pack()))


class AdamTensors(NamedTuple):
    """Parameters of one dtype, none twice. Each has its place in every field."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    codes: Sequence[Tensor]
    squares: Sequence[Tensor]
    noises: Sequence[int]
