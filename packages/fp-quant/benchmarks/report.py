"""Turns measurements into verdicts on the targets, tables and the chart."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from limits import COPYING, LIMIT, READING
from matplotlib.figure import Figure
from timing import Times

_ROOT = Path(__file__).parents[3]
OUT, PAGE = _ROOT / "build" / "bench", _ROOT / "docs" / "benchmarks.md"
_RESULTS_HEADING = "## Results\n\n"

Results = dict[str, dict[Any, Any]]
# The text under each table's heading: the table, and then a line that names the machine.
Sections = dict[str, str]

ONE_ROW, FEW_ROWS, MANY_ROWS = "Linear, 1 row", "Linear, 8 rows", "Linear, 512 rows"
WITH_AVX2, BY_ROWS = "Linear with AVX2 forced", "Linear by rows"
QUANTIZE_4, QUANTIZE_8, DEQUANTIZE = "Quantize to 4 and 6 bits", "Quantize to FP8", "Dequantize"
GENERATION, LARGE_GENERATION = "SmolLM2, one token", "Llama of 1B, one token"
# What follows a model's name.
PROMPT, LONG, BATCH = "a prompt of 256 tokens", "one token after 2,000", "one token of 8 sequences"
EXPERTS, DECODING_MEMORY = "A mixture of experts, one token", "Memory while decoding"
FORCED = ", with AVX2 forced"
GROWTH, PERPLEXITY, MEMORY = "Ten times the size", "Perplexity", "Memory"
_UNITS = {PERPLEXITY: "perplexity", MEMORY: "MB", DECODING_MEMORY: "MB"}
_DENSE = "torch bf16", "torch fp32"
_NVFP4_PERPLEXITY = 24.1


class Target(NamedTuple):
    """Our candidate must be ``ratio`` times as fast as the fastest of the baselines."""

    work: str
    ours: str
    baselines: tuple[str, ...]
    ratio: float


def _targets() -> Iterator[Target]:
    for scheme, slack in ("nvfp4", 1.4), ("mxfp4", 1.4), ("mxfp6", 1.6), ("fp8", 1.6):
        ours, quantizing = f"fewbits {scheme}", QUANTIZE_8 if scheme == "fp8" else QUANTIZE_4
        for each in ours, f"{ours}, int8":
            yield Target(ONE_ROW, each, (f"{READING} {scheme}",), 1 / slack)
        yield Target(quantizing, ours, (COPYING,), 1 / 3)
        yield Target(quantizing, f"{ours} search", (COPYING,), 1 / 12)
    for ours in "fewbits nvfp4", "fewbits mxfp4":
        yield Target(ONE_ROW, ours, ("torch int4", "bitsandbytes nf4"), 1)
        yield Target(FEW_ROWS, ours, _DENSE, 2)
        yield Target(MANY_ROWS, ours, _DENSE, 0.9)
        for work in ONE_ROW, FEW_ROWS, MANY_ROWS:
            yield Target(work, f"{ours}, int8", ("ggml q4_0 repacked", "onnxruntime int4"), 1)
        yield Target(QUANTIZE_4, ours, ("ggml mxfp4", "torchao nvfp4 compiled"), 10)
        yield Target(DEQUANTIZE, ours, ("bitsandbytes nf4",), 1)
    for scheme in "fp8", "fp8-tensor":
        yield Target(QUANTIZE_8, f"fewbits {scheme}", (f"torch {scheme} compiled",), 1.5)
    yield Target(GENERATION, "fewbits nvfp4", _DENSE, 1.6)
    yield Target(LARGE_GENERATION, "fewbits nvfp4", _DENSE, 2.5)
    yield Target(GENERATION, "fewbits nvfp4", ("bitsandbytes nf4",), 1)
    ours, theirs = "fewbits nvfp4, int8", ("llama.cpp q4_0",)
    for model, ratio in ("SmolLM2", 1), ("Llama of 1B", 1.2):
        yield from (Target(f"{model}, {w}", ours, theirs, ratio) for w in ("one token", PROMPT))
        yield from (Target(f"{model}, {work}", ours, theirs, 1) for work in (LONG, BATCH))
        yield Target(DECODING_MEMORY, f"{model}: peak", (f"{model}: weights and cache",), 1 / 1.1)
    yield Target(EXPERTS, ours, ("the dense model of its active size",), 1 / 1.3)


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _ratio(name: str, times: Times) -> str:
    """One of our times, over that of a copy or of reading its own scheme's bytes."""
    scheme = re.match(r"fewbits ([\w-]+)", name)
    floor = scheme and times.get(COPYING, times.get(f"{READING} {scheme[1]}"))
    return f"{times[name] / floor:.2f}" if floor else ""


def _ranking(work: str, values: Times) -> str:
    names = (
        values
        if work in (GROWTH, MEMORY, DECODING_MEMORY)
        else sorted(values, key=values.__getitem__)
    )
    header, rows = ["", _UNITS.get(work, "ms")], [[name, f"{values[name]:.2f}"] for name in names]
    if any(_ratio(name, values) for name in names):
        header.append("Times the copy" if COPYING in values else "Times the reading")
        rows = [[*row, _ratio(row[0], values)] for row in rows]
    return markdown_table(header, rows)


def _by_rows(results: dict[int, Times]) -> str:
    header = ["ms", *(f"{rows} row{'s' * (rows > 1)}" for rows in results)]
    rows = [
        [
            name,
            *(f"{t[name]:.3g}" if name in t else "" for t in results.values()),
            _ratio(name, results[1]),
        ]
        for name in sorted(results[1], key=results[1].__getitem__)
    ]
    return markdown_table([*header, "1 row, times the reading"], rows)


def verdicts(results: Results) -> str:
    """For the developer who runs the benchmarks. They are not published."""
    rows = []
    for work, times in results.items():
        for target in _targets():
            baselines = [baseline for baseline in target.baselines if baseline in times]
            if target.work == work.removesuffix(FORCED) and baselines:
                baseline = min(baselines, key=times.__getitem__)
                ratio = times[baseline] / times[target.ours]
                verdict = "met" if ratio >= target.ratio else "**missed**"
                rows.append(
                    [work, target.ours, baseline, f"{ratio:.2f}", f"{target.ratio:.2f}", verdict]
                )
    if PERPLEXITY in results:
        value = results[PERPLEXITY]["fewbits nvfp4"]
        verdict = "met" if value <= _NVFP4_PERPLEXITY else "**missed**"
        rows.append([PERPLEXITY, "nvfp4", "", "see above", f"at most {_NVFP4_PERPLEXITY}", verdict])
    return markdown_table(["Work", "Ours", "Baseline", "Times as fast", "Target", ""], rows)


def table(work: str, values: dict[Any, Any]) -> str:
    return _by_rows(values) if work.startswith((BY_ROWS, WITH_AVX2)) else _ranking(work, values)


def markdown(sections: Sections) -> str:
    return "\n\n".join(f"### {work}\n\n{text}" for work, text in sections.items()) + "\n"


def sections_of(text: str) -> Sections:
    """The inverse of ``markdown``."""
    parts = (part.partition("\n") for part in re.split(r"^### ", text, flags=re.MULTILINE)[1:])
    return {work: body.strip() for work, _, body in parts}


def rows_in(section: str) -> list[list[str]]:
    """The cells of its table, without the header."""
    lines = [line for line in section.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def published() -> Sections:
    return sections_of(PAGE.read_text().partition(_RESULTS_HEADING)[2])


def publish(measured: Sections, order: list[str]) -> Sections:
    """Returns all the page's tables. Those that were not measured stay as they are."""
    method, sections = PAGE.read_text().partition(_RESULTS_HEADING)[0], published() | measured
    sections = {name: sections[name] for name in (*order, *sections) if name in sections}
    PAGE.write_text(method + _RESULTS_HEADING + markdown(sections))
    return sections


def processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    match = re.search(r"cpu family\s*: (\d+)\s+model\s*: (\d+)\s+model name\s*: (.+)", text)
    return f"{match[3]} (family {match[1]}, model {match[2]})" if match else platform.machine()


def _times_in(section: str) -> Times:
    return {n: float(t) for n, t in re.findall(r"^\| (.+?) \| ([\d.]+) \|", section, re.MULTILINE)}


def draw_chart(sections: Sections, path: Path) -> None:
    panels = ONE_ROW, FEW_ROWS, MANY_ROWS, QUANTIZE_4, DEQUANTIZE, GENERATION
    texts = [sections.get(work, "") for work in panels]
    machines = {text.splitlines()[-1].partition(";")[0] for text in texts if text}
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    figure.suptitle("Milliseconds; shorter is better. Weights are 4096 x 4096, except SmolLM2's.")
    figure.supxlabel("; ".join(sorted(machines)), fontsize=9)
    hidden = "|".join(["search", "mxfp6", "fp8", "q8_0", "decoding", LIMIT, READING, COPYING])
    for axes, work, text in zip(figure.subplots(2, 3).flat, panels, texts, strict=True):
        shown = {n: t for n, t in _times_in(text).items() if not re.search(hidden, n)}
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
