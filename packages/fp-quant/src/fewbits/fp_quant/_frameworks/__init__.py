"""Quantized weights inside accelerate, diffusers, Lightning and transformers."""
