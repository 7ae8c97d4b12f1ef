"""Stacks of expert weights whose matmuls run in FP8 or FP4."""
