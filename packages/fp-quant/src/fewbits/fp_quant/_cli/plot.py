"""The pictures that fewbits-quant compare and eval draw."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .._io.paths import exists, real, replacing_file

Rows = list[dict[str, Any]]
_SUFFIXES = ".png", ".svg", ".pdf"
_DIVERGENCE = 1, "KL divergence, nats a token\n(lower is better)"
_PANELS = {
    "bytes": (1e-6, "Size, MB\n(lower is better)"),
    "tokens_per_second": (1, "Tokens a second\n(higher is better)"),
    "perplexity": (1, "Perplexity\n(lower is better)"),
    "kl_divergence": _DIVERGENCE,
    "kl": _DIVERGENCE,
    "top1_agreement": (100, "Top-1 agreement, %\n(higher is better)"),
    "cosine": (1, "Cosine similarity\n(higher is better)"),
}


@contextlib.contextmanager
def plotting(path: Path, overwrite: bool) -> Iterator[Callable[[str, Rows, str, list[str]], None]]:
    """Opens the file before the work starts, and gives the function that draws in it."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(
            f"The plot's name must end in {', '.join(_SUFFIXES)}, unlike {path.name!r}."
        )
    if not exists(path.parent):
        raise FileNotFoundError(f"The folder {str(path.parent)!r} does not exist.")
    if path.is_dir() or (exists(real(path)) and not overwrite):
        raise FileExistsError(f"{str(path)!r} exists. Pass --force, or another name with --plot.")
    with replacing_file(path) as draft:
        kind = path.suffix[1:].lower()
        yield lambda *contents: _figure(*contents).savefig(draft, format=kind, dpi=110)


def _figure(title: str, rows: Rows, label: str, fields: list[str]) -> Figure:
    """A panel for each field, with a bar for each row. The first row is the original."""
    figure = Figure(figsize=(12, 1.6 + 0.4 * len(rows)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(1, len(fields), sharey=True)
    colours = ["#999999"] + ["#2a6fb0"] * (len(rows) - 1)
    for axes, field in zip(panels, fields, strict=True):
        scale, heading = _PANELS[field]
        values = [scale * (row[field] or 0) for row in rows]
        errors = [scale * (row.get(f"{field}_error") or 0) for row in rows]
        bars = axes.barh(range(len(rows)), values, xerr=errors, color=colours)
        labels = [
            "not finite" if row[field] is None else f"{value:.4g}"
            for row, value in zip(rows, values, strict=True)
        ]
        axes.bar_label(bars, labels, padding=3)
        axes.set_title(heading, fontsize="medium")
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [row[label] for row in rows], parse_math=False)
    panels[0].invert_yaxis()
    return figure
