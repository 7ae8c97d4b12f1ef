"""The cuda back end: chooses kernels and grids for contiguous, validated, non-empty tensors."""

from . import activations, blocks, codec, cublas, draws, fp4, matmul, training
from .fallback import unless_refused, with_fallback

encode = with_fallback(codec.encode)
decode = with_fallback(codec.decode)
quantize = with_fallback(blocks.quantize)
dequantize = with_fallback(codec.dequantize)
linear = with_fallback(matmul.linear)
round_input = with_fallback(activations.round_input)
rounded_linear = with_fallback(matmul.rounded_linear)
grouped_linear = with_fallback(matmul.grouped_linear)
prepare_linear = unless_refused(matmul.prepare_linear)
transposed_matmul = unless_refused(cublas.transposed)
transposed_experts = unless_refused(matmul.transposed_experts)
philox = with_fallback(draws.philox)
random = with_fallback(draws.random)
maxima = with_fallback(training.maxima)
cast = with_fallback(training.cast)
hadamard_maxima = with_fallback(fp4.hadamard_maxima)
cast_fp4 = with_fallback(fp4.cast_fp4)
adamw = with_fallback(training.adamw)
