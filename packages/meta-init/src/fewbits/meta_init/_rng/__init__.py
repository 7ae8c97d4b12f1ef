"""Keeps random generators in step with an eager build, without drawing the numbers."""
