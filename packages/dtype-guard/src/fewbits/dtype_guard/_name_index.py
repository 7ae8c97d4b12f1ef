"""An n-gram index of names, which keeps ``guard`` linear when it gets a glob for each layer."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

_WILDCARD = re.compile(r"[*?]|\[!?\]?[^\]]*\]")
_NGRAM_LENGTH = 5
# Indexing the names costs as much as scanning them this many times.
_SCANS = 8


def candidates(names: Sequence[str], globs: Sequence[str]) -> Iterator[Sequence[int]]:
    """For each glob, the positions of the names in which ".glob." may match part of ".name."."""

    @functools.cache
    def index(length: int) -> dict[str, list[int]]:
        positions = defaultdict(list)
        for position, name in enumerate(names):
            for ngram in _ngrams(f".{name}.", length):
                positions[ngram].append(position)
        return positions

    for glob in globs:
        found: list[Sequence[int]] = [range(len(names))]
        for literal in filter(None, _WILDCARD.split(f".{glob}.")) if len(globs) > _SCANS else ():
            length = min(len(literal), _NGRAM_LENGTH)
            found += [index(length)[ngram] for ngram in _ngrams(literal, length)]
        yield min(found, key=len)


def _ngrams(text: str, length: int) -> set[str]:
    return {text[start : start + length] for start in range(len(text) - length + 1)}
