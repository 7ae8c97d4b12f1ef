"""Matches name patterns, in time that does not grow with the names that a pattern rules out."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

_WILDCARDS = re.compile(r"\[.*\]|[*?]", re.DOTALL)
_PART, _NUMBER = re.compile(r"(?<=\.)[^.]+(?=\.)"), re.compile(r"(?<=\D)\d+(?=\D)")


def _keys(text: str) -> set[str]:
    """Whole parts and whole numbers. Any text that contains this one has them too."""
    return {*_PART.findall(text), *_NUMBER.findall(text)}


def _dotted_runs(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[i:j]) for i in range(len(parts)) for j in range(i + 1, len(parts) + 1)]


class NameIndex:
    """A pattern is a name or a glob for any run of whole parts of a dotted name."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self._with_key: dict[str, list[str]] = {}
        for name in self._names:
            for key in _keys(f".{name}."):
                self._with_key.setdefault(key, []).append(name)

    def matching(self, pattern: str, argument: str) -> list[str]:
        """The names, in order. A pattern that matches none raises ValueError."""
        if not isinstance(pattern, str):
            raise TypeError(f"quantize_model: {argument} takes names or globs, not {pattern!r}.")
        dotted = f".{pattern}."
        names = [
            name
            for name in self._candidates(dotted)
            if dotted in f".{name}." or fnmatchcase(f".{name}.", f"*{dotted}*")
        ]
        if not names:
            runs = {run for name in self._names for run in _dotted_runs(name)}
            near = difflib.get_close_matches(pattern, sorted(runs))
            raise ValueError(
                f"quantize_model: the {argument} pattern {pattern!r} matches no parameter."
                + (f" Near matches: {', '.join(near)}." if near else "")
            )
        return names

    def _candidates(self, dotted: str) -> list[str]:
        """The names that have the rarest key of the pattern's literal text."""
        keys = (key for text in _WILDCARDS.split(dotted) for key in _keys(text))
        return min((self._with_key.get(key, []) for key in keys), key=len, default=self._names)
