"""The dtypes that a ScalingMeta can scale values for."""

from __future__ import annotations

import enum

import torch

from fewbits.kernels import E4M3, E5M2, FloatFormat


class Dtypes(enum.Enum):
    """MS-AMP's names. Each member's value is the torch dtype."""

    kfloat8_e4m3 = torch.float8_e4m3fn
    kfloat8_e5m2 = torch.float8_e5m2
    kfloat16 = torch.float16
    kbfloat16 = torch.bfloat16
    kfloat32 = torch.float32


FORMATS: dict[Dtypes, FloatFormat] = {Dtypes.kfloat8_e4m3: E4M3, Dtypes.kfloat8_e5m2: E5M2}
QTYPES = {fmt: qtype for qtype, fmt in FORMATS.items()}


def largest_value(qtype: Dtypes) -> float:
    return torch.finfo(qtype.value).max


def require_qtype(operation: str, qtype: object) -> None:
    if not isinstance(qtype, Dtypes):
        raise TypeError(f"{operation}: qtype must be such as Dtypes.kfloat8_e4m3, not {qtype!r}.")
