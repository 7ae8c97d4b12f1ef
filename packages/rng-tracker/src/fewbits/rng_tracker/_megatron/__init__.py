"""Megatron's interface: process groups, named random streams and activation checkpointing."""
