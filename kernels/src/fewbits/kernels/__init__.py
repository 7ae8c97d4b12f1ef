"""Low-precision number formats and the kernels that the fewbits packages share."""

from ._backends import backend
from ._bound_linear import BoundLinear
from ._formats import E2M1, E2M3, E3M2, E4M3, E4M7, E5M2, E8M0, FloatFormat
from ._functions import decode, dequantize_blocks, encode, packed_linear, quantize_blocks
from ._key import Key
from ._packed import PackedMatrix
from ._random import keyed_dropout, keyed_normal_, keyed_uniform_, philox4x32
from ._scheme import Scheme
from ._training import adamw_moment, adamw_step_, cast_fp8, encode_adamw_moment, largest_magnitudes

__all__ = [
    "E2M1",
    "E2M3",
    "E3M2",
    "E4M3",
    "E4M7",
    "E5M2",
    "E8M0",
    "BoundLinear",
    "FloatFormat",
    "Key",
    "PackedMatrix",
    "Scheme",
    "adamw_moment",
    "adamw_step_",
    "backend",
    "cast_fp8",
    "decode",
    "dequantize_blocks",
    "encode",
    "encode_adamw_moment",
    "keyed_dropout",
    "keyed_normal_",
    "keyed_uniform_",
    "largest_magnitudes",
    "packed_linear",
    "philox4x32",
    "quantize_blocks",
]
