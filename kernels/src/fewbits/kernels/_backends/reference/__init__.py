"""The reference back end: plain PyTorch on any device, and the specification of the others.

Every function fills outputs that the caller has allocated, and none is given an empty matrix.
Rows are taken a few at a time, so that no full fp32 copy exists. Divisors are always tensors,
because torch turns division by a number into a multiplication on some devices.
"""

from .quantization import decode, dequantize, encode, linear, quantize
from .streams import philox, random
from .training import adamw, cast, maxima

__all__ = [
    "adamw",
    "cast",
    "decode",
    "dequantize",
    "encode",
    "linear",
    "maxima",
    "philox",
    "quantize",
    "random",
]
