"""The cuda back end: chooses kernels and grids for contiguous, validated, non-empty tensors."""

import functools

from ..reference import activations, composed, fp4
from . import blocks, codec, draws, matmul, training
from .fallback import with_fallback

encode = with_fallback(codec.encode)
decode = with_fallback(codec.decode)
quantize = with_fallback(blocks.quantize)
dequantize = with_fallback(codec.dequantize)
linear = with_fallback(matmul.linear)
round_input = activations.round_input
rounded_linear = functools.partial(composed.round_then_multiply, linear)
grouped_linear = functools.partial(composed.expert_by_expert, linear, rounded_linear)
philox = with_fallback(draws.philox)
random = with_fallback(draws.random)
maxima = with_fallback(training.maxima)
cast = with_fallback(training.cast)
hadamard_maxima, cast_fp4 = fp4.hadamard_maxima, fp4.cast_fp4
adamw = with_fallback(training.adamw)
