"""QuantizedTensor, its aten handlers, and the function that makes one."""
