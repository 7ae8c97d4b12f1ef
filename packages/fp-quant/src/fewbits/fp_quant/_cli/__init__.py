"""The fewbits-quant command."""
