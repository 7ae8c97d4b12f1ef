"""The entry points for whole models: quantizing, saving and loading them."""
