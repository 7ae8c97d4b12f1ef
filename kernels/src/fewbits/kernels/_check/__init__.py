"""``python -m fewbits.kernels --check``, which compares compiled kernels with the reference."""
