"""Tables of plain text, for reports."""

from __future__ import annotations

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], *, align_right: bool = False) -> str:
    """The first column is always aligned left."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    pad = str.rjust if align_right else str.ljust
    lines = ("  ".join([name.ljust(first), *map(pad, rest, widths)]) for name, *rest in rows)
    return "\n".join(line.rstrip() for line in lines)
