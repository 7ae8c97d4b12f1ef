"""The recorded graph: its steps, the storages that refer to them, and their replay."""
