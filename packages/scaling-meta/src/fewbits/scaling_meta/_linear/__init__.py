"""One FP8 linear layer: its recipes, matmuls, custom ops and module."""
