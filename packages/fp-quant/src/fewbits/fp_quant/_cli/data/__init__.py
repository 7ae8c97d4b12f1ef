"""The text that the command calibrates and measures on: files, their records, and tokens."""
