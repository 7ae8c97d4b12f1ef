"""Recognises kinds of tensors and modules without importing the code that defines them.

The packages know each other's by ``__fewbits__``, whose keys docs/architecture.md defines.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor


def declared(owner: object, key: str, default: Any = None) -> Any:
    """What the object declares under ``key``, or else what its class does."""
    inherited = getattr(type(owner), "__fewbits__", {}).get(key, default)
    return getattr(owner, "__fewbits__", {}).get(key, inherited)


def is_dtensor(t: object) -> bool:
    # Not isinstance(t, DTensor), since importing DTensor takes about a second.
    return hasattr(t, "device_mesh") and hasattr(t, "placements") and isinstance(t, Tensor)


def local_part(t: Any) -> Tensor:
    part: Tensor = t.to_local() if is_dtensor(t) else t
    return part
