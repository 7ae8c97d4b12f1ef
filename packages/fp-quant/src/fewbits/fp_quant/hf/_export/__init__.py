"""What a folder needs in order to leave: a model card, and the layout that vLLM reads."""
