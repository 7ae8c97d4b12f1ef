"""MS-AMP's tables of dtypes, in which uint8 stands for E4M3 and int8 for E5M2."""

from __future__ import annotations

from typing import ClassVar

import torch

from .._scales.dtypes import FORMATS, largest_value
from .._scales.dtypes import Dtypes as QType


class Dtypes:
    """The floating members are those of ``fewbits.scaling_meta.Dtypes``. No other can be scaled."""

    kbyte, kint32 = torch.uint8, torch.int32
    kfloat32, kfloat16, kbfloat16 = QType.kfloat32, QType.kfloat16, QType.kbfloat16
    kfloat8_e4m3, kfloat8_e5m2 = QType.kfloat8_e4m3, QType.kfloat8_e5m2

    qtype_to_dtype: ClassVar = {qtype: qtype.value for qtype in QType} | {
        kfloat8_e4m3: torch.uint8,
        kfloat8_e5m2: torch.int8,
    }
    dtype_to_qtype: ClassVar = {dtype: qtype for qtype, dtype in qtype_to_dtype.items()}

    @staticmethod
    def is_fp8_qtype(qtype: object) -> bool:
        return qtype in FORMATS

    @staticmethod
    def get_dtype_from_qtype(qtype: QType) -> torch.dtype:
        """The dtype of a ``ScalingTensor``'s value, which is uint8 for both FP8 formats."""
        return torch.uint8 if qtype in FORMATS else qtype.value


class Floating:
    """The largest finite value of each qtype, and of the dtype that stands for it."""

    qfp_max: ClassVar = {qtype: largest_value(qtype) for qtype in QType}
    fp_maxs: ClassVar = {Dtypes.qtype_to_dtype[qtype]: top for qtype, top in qfp_max.items()}
