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
        self.names = list(names)
        self._with_key: dict[str, list[str]] = {}
        for name in self.names:
            for key in _keys(f".{name}."):
                self._with_key.setdefault(key, []).append(name)

    def matching(self, pattern: str, *, from_root: bool = False) -> list[str]:
        """The names, in order. With ``from_root``, the run must start with a name's first part."""
        dotted = f".{pattern}."
        glob = f"{dotted}*" if from_root else f"*{dotted}*"
        # A name may itself hold brackets, so the pattern also counts as plain text.
        has_text = str.startswith if from_root else str.__contains__
        return [
            name
            for name in self._candidates(dotted)
            if has_text(f".{name}.", dotted) or fnmatchcase(f".{name}.", glob)
        ]

    def require(self, pattern: str, operation: str, argument: str, things: str) -> list[str]:
        """``matching``, for a user's pattern: one that matches nothing raises ValueError."""
        if not isinstance(pattern, str):
            raise TypeError(f"{operation}: {argument} takes names or globs, not {pattern!r}.")
        if not (names := self.matching(pattern)):
            runs = {run for name in self.names for run in _dotted_runs(name)}
            near = difflib.get_close_matches(pattern, sorted(runs))
            raise ValueError(
                f"{operation}: the {argument} pattern {pattern!r} matches no {things}."
                + (f" Near matches: {', '.join(near)}." if near else "")
            )
        return names

    def _candidates(self, dotted: str) -> list[str]:
        """The names that have the rarest key of the pattern's literal text."""
        keys = (key for text in _WILDCARDS.split(dotted) for key in _keys(text))
        return min((self._with_key.get(key, []) for key in keys), key=len, default=self.names)
