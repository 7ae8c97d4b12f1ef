"""QuantizedTensor, the ops that it serves, and how one is made."""
