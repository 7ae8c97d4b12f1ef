"""The key of a random stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

WORD = (1 << 32) - 1
Rounding = Literal["nearest", "stochastic"]


class Key:
    """Two 32-bit words in an int64 tensor, so that torch.compile does not specialise on them.

    A key on the CPU serves tensors on any device. A key on a GPU serves that GPU, and is read when
    a kernel runs, so a captured CUDA graph follows writes to its ``words``. Of a tensor's words,
    only the low 32 bits count.
    """

    def __init__(self, words: Tensor | Sequence[int]) -> None:
        if not isinstance(words, Tensor):
            pair = isinstance(words, Sequence) and len(words) == 2
            if not (pair and all(isinstance(word, int) and 0 <= word <= WORD for word in words)):
                raise ValueError(f"Key: expected two ints from 0 to 2^32 - 1, not {words!r}.")
            words = torch.tensor(words, dtype=torch.int64, device="cpu")
        if words.dtype != torch.int64 or words.shape != (2,):
            raise ValueError(
                f"Key: the tensor must be int64 of shape (2,), not {words.dtype} of shape "
                f"{tuple(words.shape)}."
            )
        self.words = words

    def to(self, device: torch.device | str) -> Key:
        return Key(self.words.to(device))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and words_of(self.words) == words_of(other.words)

    def __hash__(self) -> int:
        return hash(words_of(self.words))

    def __repr__(self) -> str:
        return "Key((0x{:08x}, 0x{:08x}))".format(*words_of(self.words))


torch.serialization.add_safe_globals([Key])


def words_of(key: Tensor) -> tuple[int, int]:
    low, high = key.tolist()
    return low & WORD, high & WORD


def key_tensor(operation: str, key: Key | Sequence[int] | None) -> Tensor:
    if isinstance(key, Key):
        return key.words
    if not isinstance(key, tuple | list):
        raise TypeError(f"{operation}: key must be a Key or its two words, not {key!r}.")
    return Key(key).words


def rounding_key(operation: str, rounding: str, key: Key | None) -> Tensor | None:
    if rounding not in ("nearest", "stochastic"):
        raise ValueError(
            f"{operation}: rounding must be 'nearest' or 'stochastic', not {rounding!r}."
        )
    if (rounding == "stochastic") != (key is not None):
        raise ValueError(f"{operation}: rounding='stochastic' and key= must be given together.")
    return None if key is None else key_tensor(operation, key)


def require_usable_key(operation: str, key: Tensor, device: torch.device) -> None:
    Key(key)
    if not key.is_cpu and key.device != device:
        raise ValueError(f"{operation}: a key on {key.device} cannot serve a tensor on {device}.")
