"""Files and folders on the disk. Nothing here imports transformers."""
