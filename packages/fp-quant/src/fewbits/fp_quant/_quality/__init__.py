"""Measures what quantizing costs, and uses that to choose schemes and to distil."""
