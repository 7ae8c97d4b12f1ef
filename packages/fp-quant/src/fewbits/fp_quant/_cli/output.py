"""What a command prints."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from fewbits.kernels._shared.tables import format_table

# Control characters, and those that reverse the direction of what follows.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Result(NamedTuple):
    data: dict[str, Any]
    text: str | None


def printable(text: str) -> str:
    """Escapes control characters, since names and generated text come from untrusted files."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    return format_table(cells, align_right=True)
