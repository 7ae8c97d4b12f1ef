"""Whole models: choosing layers, converting them, and reporting on them."""
