"""fast_decoding(exact=False), which runs a whole model in one native call."""
