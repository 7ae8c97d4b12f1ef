"""The reference back end: plain PyTorch on any device, and the specification of the others.

Every function fills outputs that the caller has allocated, and none is given an empty matrix.
Rows are taken a few at a time, so that no full fp32 copy exists. Divisors are always tensors,
because torch turns division by a number into a multiplication on some devices.
"""

from functools import partial as _partial

from . import composed
from .activations import round_input
from .fp4 import cast_fp4, hadamard_maxima
from .quantization import decode, dequantize, encode, linear, quantize
from .streams import philox, random
from .training import adamw, cast, maxima

rounded_linear = _partial(composed.round_then_multiply, linear)
grouped_linear = _partial(composed.expert_by_expert, linear, rounded_linear)

__all__ = [
    "adamw",
    "cast",
    "cast_fp4",
    "decode",
    "dequantize",
    "encode",
    "grouped_linear",
    "hadamard_maxima",
    "linear",
    "maxima",
    "philox",
    "quantize",
    "random",
    "round_input",
    "rounded_linear",
]
