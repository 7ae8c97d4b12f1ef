"""Keys from names. The derivation is a stored format: it can never change."""

from __future__ import annotations

import hashlib
import struct

import torch

from fewbits.kernels import Key

from .._arguments import integer

_VERSION = b"fewbits.key.v1"


def digest(seed: int, name: str, *ints: int) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"key: name must be a string, not {name!r}.")
    fields = [str(integer("key", "seed", seed)), name]
    fields += [str(integer("key", "each argument after the name", number)) for number in ints]
    # Each field follows its length, so no two lists of arguments make the same message.
    message = b"".join(struct.pack("<Q", len(data)) + data for data in map(str.encode, fields))
    return hashlib.blake2b(message, digest_size=8, person=_VERSION).digest()


def key(seed: int, name: str, *ints: int) -> Key:
    """The key of these arguments, in every process and release. There is no call counter.

    The integers may have any size and sign. Under torch.compile, make keys outside and pass them.
    """
    words = struct.unpack("<II", digest(seed, name, *ints))
    return Key(torch.tensor(words, dtype=torch.int64, device="cpu"))
