"""Names layers in a compressed-tensors config so that an engine finds them under its own names.

vLLM puts other prefixes on most layers, and renames those inside a vision tower. A layer that the
config then misses is loaded in the wrong format, at times without an error.
"""

from __future__ import annotations

import re
from collections.abc import Collection

_EXPERT = re.compile(r"(?<=experts\.)\d+")
_BLOCK = re.compile(r"(?<=\.)\d+(?=\.)")
_ANY_EXPERT = "<expert>"


def under_any_prefix(pattern: str) -> str:
    return rf"re:(.*\.)?{pattern}$"


def _endings(name: str) -> list[str]:
    """From the shortest."""
    parts = _EXPERT.sub(_ANY_EXPERT, name).split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def towers_among(names: Collection[str], others: Collection[str]) -> list[str]:
    """Patterns for all that is inside each part of the model that holds none of the others."""
    taken = {part for name in others for part in name.split(".")}
    parents = (_BLOCK.split(name)[0].split(".")[:-1] for name in names)
    towers = {next((part for part in each if part not in taken), "") for each in parents}
    return [under_any_prefix(rf"{re.escape(tower)}\..*") for tower in sorted(towers) if tower]


def patterns_for(names: Collection[str], others: Collection[str]) -> list[str]:
    """The names, and patterns that match them under any prefix but match none of the others."""
    taken_ends = {ending for name in others for ending in _endings(name)}
    patterns = set()
    blocks: dict[tuple[str, str], set[int]] = {}
    for name in names:
        found = (_BLOCK.search(end) for end in _endings(name) if end not in taken_ends)
        if block := next(filter(None, found), None):
            around = block.string[: block.start()], block.string[block.end() :]
            blocks.setdefault(around, set()).add(int(block[0]))
    # One pattern for all blocks, because a reader tries each pattern on each layer.
    for (before, after), numbers in blocks.items():
        either = "|".join(map(str, sorted(numbers)))
        patterns.add(f"{re.escape(before)}({either}){re.escape(after)}")
    anywhere = sorted(under_any_prefix(each.replace(_ANY_EXPERT, r"\d+")) for each in patterns)
    return [*sorted(names), *anywhere]
