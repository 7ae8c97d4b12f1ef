"""The operators in ``torch.ops.fewbits``, and the public functions that call them."""
