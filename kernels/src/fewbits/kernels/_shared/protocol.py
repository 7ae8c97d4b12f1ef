"""Reads ``__fewbits__``, by which the packages recognise each other's tensors and modules.

docs/architecture.md defines its keys.
"""

from __future__ import annotations

from typing import Any


def declared(owner: object, key: str, default: Any = None) -> Any:
    """What the object declares under ``key``, or else what its class does."""
    inherited = getattr(type(owner), "__fewbits__", {}).get(key, default)
    return getattr(owner, "__fewbits__", {}).get(key, inherited)
