"""Narrows a glob to the names that it may match, so that many globs do not each visit them all."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

_WILDCARD = re.compile(r"[*?]|\[!?\]?[^\]]*\]")
_PIECE_LENGTH = 5
# Indexing the names costs as much as this many scans.
_SCANS = 8


class NameIndex:
    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._scans = 0
        self._by_length: dict[int, dict[str, list[int]]] = {}

    def candidates(self, glob: str) -> Sequence[int]:
        """The positions, in order, of all names for which the glob may match part of ".name."."""
        found: Sequence[int] = range(len(self.names))
        self._scans += 1
        if self._scans > _SCANS:
            for literal in filter(None, _WILDCARD.split(glob)):
                length = min(len(literal), _PIECE_LENGTH)
                index = self._index(length)
                found = min(found, *(index.get(p, ()) for p in _pieces(literal, length)), key=len)
        return found

    def _index(self, length: int) -> dict[str, list[int]]:
        if length not in self._by_length:
            index = self._by_length[length] = defaultdict(list)
            for position, name in enumerate(self.names):
                for piece in _pieces(f".{name}.", length):
                    index[piece].append(position)
        return self._by_length[length]


def _pieces(text: str, length: int) -> set[str]:
    return {text[start : start + length] for start in range(len(text) - length + 1)}
