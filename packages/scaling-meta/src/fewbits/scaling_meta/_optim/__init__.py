"""AdamW with low-precision moments."""
