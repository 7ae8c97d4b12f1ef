"""Plumbing for the packages that depend on this one. It is not public."""
