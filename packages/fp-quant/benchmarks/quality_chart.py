"""The README's chart of KL divergence against bits for each weight."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

# Each method's colour and marker, in the legend's order.
_STYLES = {
    "fewbits, distilled": ("#04324a", "*"),
    "fewbits, calibrated": ("#0b6e99", "o"),
    "fewbits, self-calibrated": ("#0b6e99", "P"),
    "fewbits, rounded": ("#6db3d1", "o"),
    "llama.cpp, importance matrix": ("#c8691a", "s"),
    "llm-compressor, GPTQ": ("#7a4fa3", "D"),
    "torchao, rounded": ("#3f8f4f", "^"),
    "bitsandbytes, rounded": ("#666666", "v"),
}
# Most points stand at 4.5 bits, so the labels of those with fewer go on their other side.
_CROWDED_BITS = 4.5


class Point(NamedTuple):
    method: str
    kind: str
    bits: float
    kl: float


def draw(points: list[Point], path: Path) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()
    for method, (colour, marker) in _STYLES.items():
        if own := sorted((each.bits, each.kl) for each in points if each.method == method):
            size = 12 if marker == "*" else 6
            style = {"color": colour, "marker": marker, "markersize": size, "linewidth": 0.8}
            line = "-" if len(own) > 2 else ""
            axes.plot(*zip(*own, strict=True), linestyle=line, label=method, **style)
    for method, kind, bits, kl in points:
        is_left = bits < _CROWDED_BITS or method == "fewbits, distilled"
        offset, side = ((-9, 0), "right") if is_left else ((8, 0), "left")
        background = {"facecolor": "white", "edgecolor": "none", "alpha": 0.75, "pad": 0.3}
        text = {"color": _STYLES[method][0], "fontsize": 8, "va": "center", "bbox": background}
        axes.annotate(kind, (bits, kl), offset, textcoords="offset points", ha=side, **text)
    axes.set_title("SmolLM2-135M on WikiText-2; lower and further left is better")
    axes.set(xlabel="Bits for each weight, with scales", yscale="log")
    axes.set_ylabel("KL divergence from the original, nats a token")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.margins(x=0.15)
    axes.grid(which="both", color="#eeeeee")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
