"""The numbers of one AdamW step."""

from __future__ import annotations

import struct
from typing import NamedTuple


class AdamStep(NamedTuple):
    """The struct of _include/adamw.h."""

    l2: float  # the weight decay that joins the gradient
    decay: float  # what is left of the parameter after the other kind
    beta1: float
    rest1: float  # with l2, negated to maximize
    beta2: float
    rest2: float
    correction2: float
    eps: float
    step_size: float
    noise_start: int

    def pack(self) -> bytes:
        return struct.pack("=9fI", *self)

    def in_fp32(self) -> AdamStep:
        return AdamStep(*struct.unpack("=9fI", self.pack()))
