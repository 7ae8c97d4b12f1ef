"""The picture that fewbits-quant compare draws."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .._io.paths import exists, real, replacing_file

Rows = list[dict[str, Any]]
_SUFFIXES = ".png", ".svg", ".pdf"
_PANELS = (
    ("bytes", 1e-6, "Size, MB\n(lower is better)"),
    ("tokens_per_second", 1, "Tokens a second\n(higher is better)"),
    ("perplexity", 1, "Perplexity\n(lower is better)"),
    ("kl_divergence", 1, "KL divergence, nats a token\n(lower is better)"),
)


@contextlib.contextmanager
def plotting(path: Path, overwrite: bool) -> Iterator[Callable[[str, Rows], None]]:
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
        yield lambda title, rows: _figure(title, rows).savefig(draft, format=kind, dpi=110)


def _figure(title: str, rows: Rows) -> Figure:
    """One bar for each row in each panel. The first row is the unquantized model."""
    figure = Figure(figsize=(12, 1.6 + 0.4 * len(rows)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    colours = ["#999999"] + ["#2a6fb0"] * (len(rows) - 1)
    for axes, (field, scale, heading) in zip(panels, _PANELS, strict=True):
        values = [scale * (row[field] or 0) for row in rows]
        bars = axes.barh([row["scheme"] for row in rows], values, color=colours)
        labels = [
            "not finite" if row[field] is None else f"{value:.4g}"
            for row, value in zip(rows, values, strict=True)
        ]
        axes.bar_label(bars, labels, padding=3)
        axes.set_title(heading, fontsize="medium")
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    return figure
