"""PEFT's adapters on a quantized base model."""
