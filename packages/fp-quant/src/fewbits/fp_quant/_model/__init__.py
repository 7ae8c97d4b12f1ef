"""Whole models: choosing weights, quantizing, saving and loading them."""
