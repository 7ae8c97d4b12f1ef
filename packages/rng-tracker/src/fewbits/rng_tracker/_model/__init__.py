"""Keyed initialization and keyed dropout for whole models."""
