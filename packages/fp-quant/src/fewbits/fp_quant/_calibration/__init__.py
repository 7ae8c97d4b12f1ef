"""GPTQ: rounding that keeps each layer's output close on sample inputs."""
