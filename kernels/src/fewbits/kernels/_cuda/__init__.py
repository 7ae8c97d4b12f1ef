"""The cuda back end: chooses kernels and grids for contiguous, validated, non-empty tensors."""

from .blocks import quantize
from .draws import philox, random
from .products import linear
from .streaming import decode, dequantize, encode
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
