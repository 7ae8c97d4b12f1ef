"""Low-precision number formats and the kernels that the fewbits packages share."""

from ._backends import backend
from ._bound_linear import BoundLinear
from ._formats import E2M1, E2M3, E3M2, E4M3, E4M7, E5M2, E8M0, FloatFormat
from ._functions import decode, dequantize_blocks, encode, packed_linear, quantize_blocks
from ._key import Key
from ._packed import PackedMatrix
from ._random import keyed_dropout, keyed_normal_, keyed_uniform_, philox4x32
from ._scheme import Scheme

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
    "backend",
    "decode",
    "dequantize_blocks",
    "encode",
    "keyed_dropout",
    "keyed_normal_",
    "keyed_uniform_",
    "packed_linear",
    "philox4x32",
    "quantize_blocks",
]
