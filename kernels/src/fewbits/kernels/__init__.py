"""Low-precision number formats and the kernels that the fewbits packages share."""

from . import _old_names
from ._activations import Activations
from ._backends.dispatch import backend
from ._bound_linear import BoundLinear
from ._formats import E2M1, E2M3, E3M2, E4M3, E4M7, E5M2, E8M0, FloatFormat
from ._key import Key
from ._ops.activations import round_activations
from ._ops.adamw import adamw_moment, adamw_step_, encode_adamw_moment
from ._ops.casts import cast_fp8, largest_magnitudes
from ._ops.codec import decode, encode
from ._ops.fp4 import cast_fp4, hadamard_maxima
from ._ops.grouped import grouped_linear
from ._ops.linear import packed_linear
from ._ops.quantization import dequantize_blocks, quantize_blocks
from ._ops.random import keyed_dropout, keyed_normal_, keyed_uniform_, philox4x32
from ._packed import PackedMatrix
from ._scheme import Scheme
from ._shared import old_names as _old

__all__ = [
    "E2M1",
    "E2M3",
    "E3M2",
    "E4M3",
    "E4M7",
    "E5M2",
    "E8M0",
    "Activations",
    "BoundLinear",
    "FloatFormat",
    "Key",
    "PackedMatrix",
    "Scheme",
    "adamw_moment",
    "adamw_step_",
    "backend",
    "cast_fp4",
    "cast_fp8",
    "decode",
    "dequantize_blocks",
    "encode",
    "encode_adamw_moment",
    "grouped_linear",
    "hadamard_maxima",
    "keyed_dropout",
    "keyed_normal_",
    "keyed_uniform_",
    "largest_magnitudes",
    "packed_linear",
    "philox4x32",
    "quantize_blocks",
    "round_activations",
]

_old.keep_old_names(__name__, _old_names.OLD_NAMES)
