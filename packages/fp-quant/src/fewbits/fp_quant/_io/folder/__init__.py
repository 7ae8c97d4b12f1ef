"""Model folders as transformers lays them out. Nothing here imports transformers."""
