"""Other tools' ways to store quantized weights in a folder. Each has a module of its own."""
