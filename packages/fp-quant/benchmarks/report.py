"""Turns measurements into verdicts on the targets, tables and the chart."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from limits import LIMIT
from matplotlib.figure import Figure

Results = dict[str, dict[Any, Any]]

ONE_ROW, FEW_ROWS, MANY_ROWS = "Linear, 1 row", "Linear, 8 rows", "Linear, 512 rows"
QUANTIZE_4, QUANTIZE_8, DEQUANTIZE = "Quantize to 4 bits", "Quantize to FP8", "Dequantize"
GENERATION, LARGE_GENERATION = "SmolLM2, one token", "Llama of 1B, one token"
BY_ROWS, GROWTH = "Linear in nvfp4 by rows", "Ten times the size"
PERPLEXITY, MEMORY = "Perplexity", "Memory"
_UNITS = {PERPLEXITY: "perplexity", MEMORY: "MB"}
_DENSE = "torch bf16", "torch fp32"
_NVFP4_PERPLEXITY = 24.1


class Target(NamedTuple):
    """Our scheme must be ``ratio`` times as fast as the fastest of the baselines."""

    work: str
    scheme: str
    baselines: tuple[str, ...]
    ratio: float


def _targets(avx512: bool) -> Iterator[Target]:
    for scheme in "nvfp4", "mxfp4":
        yield Target(ONE_ROW, scheme, _DENSE, 5 if avx512 else 2.8)
        for baseline in f"ggml {scheme}", f"ggml {scheme} repacked":
            yield Target(ONE_ROW, scheme, (baseline,), 1.5 if avx512 else 1)
        yield Target(ONE_ROW, scheme, ("torch int4", "bitsandbytes nf4"), 1)
        yield Target(FEW_ROWS, scheme, _DENSE, 2)
        yield Target(MANY_ROWS, scheme, _DENSE, 0.9)
        baselines = f"ggml {scheme}", f"torchao {scheme}", f"torchao {scheme} compiled"
        yield Target(QUANTIZE_4, scheme, (*baselines, "bitsandbytes nf4"), 10)
        yield Target(DEQUANTIZE, scheme, ("bitsandbytes nf4",), 1)
    for scheme, ratio in ("mxfp6", 2), ("mxfp8", 1.6), ("fp8", 1.6):
        yield Target(ONE_ROW, scheme, _DENSE, ratio if avx512 else 1.5)
    for scheme in "fp8", "fp8-tensor":
        yield Target(QUANTIZE_8, scheme, (f"torch {scheme} compiled",), 1.5)
    yield Target(GENERATION, "nvfp4", _DENSE, 1.6)
    yield Target(LARGE_GENERATION, "nvfp4", _DENSE, 2.5)
    yield Target(GENERATION, "nvfp4", ("bitsandbytes nf4",), 1)


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _ranking(work: str, values: dict[str, float]) -> str:
    names = values if work in (GROWTH, MEMORY) else sorted(values, key=values.__getitem__)
    return _table(["", _UNITS.get(work, "ms")], [[name, f"{values[name]:.2f}"] for name in names])


def _by_rows(results: dict[int, dict[str, float]]) -> str:
    cells = [[str(rows), *(f"{t:.3g}" for t in times.values())] for rows, times in results.items()]
    return _table(["Rows; ms", *next(iter(results.values()))], cells)


def verdicts(results: Results, avx512: bool) -> str:
    """For the developer who runs the benchmarks. They are not published."""
    rows = []
    for work, times in results.items():
        for target in _targets(avx512):
            baselines = [baseline for baseline in target.baselines if baseline in times]
            if target.work == work and baselines:
                baseline = min(baselines, key=times.__getitem__)
                ratio = times[baseline] / times[f"fewbits {target.scheme}"]
                verdict = "met" if ratio >= target.ratio else "**missed**"
                rows.append(
                    [work, target.scheme, baseline, f"{ratio:.2f}", f"{target.ratio:g}", verdict]
                )
    if PERPLEXITY in results:
        value = results[PERPLEXITY]["fewbits nvfp4"]
        verdict = "met" if value <= _NVFP4_PERPLEXITY else "**missed**"
        rows.append([PERPLEXITY, "nvfp4", "", "see above", f"at most {_NVFP4_PERPLEXITY}", verdict])
    header = ["Work", "Scheme", "Baseline", "Times as fast", "Target", ""]
    return _table(header, rows)


def markdown(results: Results, machine: str) -> str:
    sections = [machine]
    for work, values in results.items():
        table = _by_rows(values) if work.startswith(BY_ROWS) else _ranking(work, values)
        sections += [f"### {work}", table]
    return "\n\n".join(sections) + "\n"


def draw_chart(results: Results, machine: str, path: Path) -> None:
    figure = Figure(figsize=(11, 6), layout="constrained")
    figure.suptitle("Milliseconds; shorter is better. Weights are 4096 x 4096, except SmolLM2's.")
    figure.supxlabel(machine.partition(";")[0], fontsize=9)
    panels = ONE_ROW, FEW_ROWS, MANY_ROWS, QUANTIZE_4, DEQUANTIZE, GENERATION
    for axes, work in zip(figure.subplots(2, 3).flat, panels, strict=True):
        hidden = "search", "copy_", "mxfp6", "fp8", "decoding", LIMIT
        shown = {n: t for n, t in results.get(work, {}).items() if not n.endswith(hidden)}
        names = sorted(shown, key=shown.__getitem__)
        # The slowest baselines would flatten every other bar, so theirs are cut off and hatched.
        limit = min(
            max(shown.values(), default=1), 2.2 * shown[names[len(names) // 2]] if names else 1
        )
        bars = axes.barh(
            names,
            [min(shown[name], limit) for name in names],
            color=["#0b6e99" if name.startswith("fewbits") else "#c4c4c4" for name in names],
            hatch=["//" if shown[name] > limit else "" for name in names],
            edgecolor="white",
        )
        axes.bar_label(bars, [f"{shown[name]:.3g}" for name in names], padding=3, fontsize=8)
        axes.set(title=work, xticks=[], xlim=(0, 1.2 * limit))
        axes.invert_yaxis()
        axes.tick_params(labelsize=8, length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
