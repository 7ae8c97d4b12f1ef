"""fast_decoding, which runs one token without most of transformers' Python."""
