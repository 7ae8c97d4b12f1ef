"""DeepSpeed's quantization interface, on our kernels."""
