"""Finds a module's deferred tensors, computes them, and swaps the results in."""
