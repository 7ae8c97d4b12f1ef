"""Counter-based random tensors, whose values do not depend on how they are sharded."""
