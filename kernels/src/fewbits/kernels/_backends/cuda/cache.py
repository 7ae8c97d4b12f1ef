"""Compiled kernels on disk. An entry that cannot be read, trusted or written is only a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

CACHE_VARIABLE = "FEWBITS_CACHE_DIR"
_DIGEST_SIZE = hashlib.sha256().digest_size


def folder() -> Path | None:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fewbits"
    except RuntimeError:  # a user with no home
        return None


def _checksum(name: str, binary: bytes) -> bytes:
    return hashlib.sha256(name.encode() + binary).digest()


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """What ``build`` gave for this key. Ranks that miss together all build, and none waits."""
    if (root := folder()) is None:
        return build()
    entry = root / f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if stored[:_DIGEST_SIZE] == _checksum(entry.name, stored[_DIGEST_SIZE:]):
            return stored[_DIGEST_SIZE:]
    binary = build()
    temporary = entry.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        root.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(_checksum(entry.name, binary) + binary)
        temporary.replace(entry)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
    return binary
