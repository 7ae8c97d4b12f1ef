"""Turns each op into a step of the graph."""
