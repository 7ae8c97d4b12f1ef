"""Quantized weights under FSDP2, DDP and torch's collectives."""
