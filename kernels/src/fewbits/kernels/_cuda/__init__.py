"""The cuda back end: chooses kernels and grids for contiguous, validated, non-empty tensors."""

from .blocks import quantize
from .draws import philox, random
from .products import linear
from .streaming import decode, dequantize, encode

__all__ = ["decode", "dequantize", "encode", "linear", "philox", "quantize", "random"]
