"""The cuda back end: chooses kernels and grids for contiguous, validated, non-empty tensors."""

from .products import linear
from .blocks import quantize
from .streaming import decode, dequantize, encode

__all__ = ["decode", "dequantize", "encode", "linear", "quantize"]
