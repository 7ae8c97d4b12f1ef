"""Scales and their amax histories: how they are computed, stored and updated."""
