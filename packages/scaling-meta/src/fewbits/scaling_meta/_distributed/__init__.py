"""DTensors, process groups, and FP8 communication under DDP and FSDP2."""
