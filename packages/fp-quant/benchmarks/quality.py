"""KL divergence against bits for each weight, for fewbits and its peers: a table and a chart.

Each row's result is kept, so a run that is cut off goes on where it stopped.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import time
import zlib
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import quality_chart
import report
import torch
from prepared import SMALL, cached, unquantized
from quality_methods import Methods, Quantized, bitsandbytes, torchao, windows
from torch import Tensor, nn

from fewbits.fp_quant import evaluate

TEST_WINDOWS = 16
SECTION = "KL divergence"
# The distribution behind each tool's name.
_PACKAGES = {"llama.cpp": "llama-cpp-python", "llm-compressor": "llmcompressor"}
_HEADER = "Method", "Type", "Bits", "KL divergence", "Top-1 agreement", "Version"
Rows = dict[tuple[str, str], Callable[[], Quantized]]


def rows_of(methods: Methods) -> Rows:
    rows: Rows = {}
    for scheme in "mxfp4", "nvfp4", "mxfp6", "fp8":
        rows["fewbits, rounded", scheme] = partial(methods.fewbits, f"--scheme={scheme}")
    for scheme in "mxfp4", "nvfp4":
        flags = f"--scheme={scheme}", "--calibrate"
        rows["fewbits, calibrated", scheme] = partial(methods.fewbits, *flags)
    for kind in "IQ4_NL", "Q4_K_M", "Q5_K_M", "Q8_0":
        rows["llama.cpp, importance matrix", kind] = partial(methods.llama_cpp, kind)
    distilling = "--calibrate", "--distill=20"
    return rows | {
        ("fewbits, calibrated", "--bits 5.5"): partial(
            methods.fewbits, "--bits=5.5", "--calibrate"
        ),
        ("fewbits, self-calibrated", "nvfp4"): partial(methods.fewbits, "--self-calibrate"),
        ("fewbits, distilled", "nvfp4"): partial(methods.fewbits, *distilling),
        ("llm-compressor, GPTQ", "NVFP4A16"): partial(methods.llm_compressor, "NVFP4A16"),
        ("torchao, rounded", "nvfp4"): torchao,
        ("bitsandbytes, rounded", "nf4, double"): bitsandbytes,
    }


class _Original(nn.Module):
    """Replays the original's logits, which would otherwise be half the time of each row."""

    def __init__(self, inputs: Tensor, prefix: str) -> None:
        super().__init__()

        @torch.no_grad()
        def write(path: Path) -> None:
            model = unquantized(SMALL, torch.float32)
            torch.save([model(window[None]).logits for window in inputs], path)

        self._inputs = inputs.tolist()
        self._logits = torch.load(cached(f"{prefix}/logits.pt", write), mmap=True)

    def forward(self, window: Tensor) -> SimpleNamespace:
        return SimpleNamespace(logits=self._logits[self._inputs.index(window[0].tolist())])


def measure(method: str, make: Callable[[], Quantized], text: Path, prefix: str, out: Path) -> None:
    start = time.perf_counter()
    model, bits = make()
    seconds, inputs = time.perf_counter() - start, windows(text, TEST_WINDOWS)
    score = evaluate(_Original(inputs, prefix), model, inputs.split(1))
    tool = method.partition(",")[0]
    release = "" if tool == "fewbits" else version(_PACKAGES.get(tool, tool))
    extras = {"bits": bits, "seconds": seconds, "version": release}
    out.write_text(json.dumps(dataclasses.asdict(score) | extras))


def cells(result: dict[str, Any]) -> list[str]:
    digits = 5 if result["kl"] < 0.01 else 4
    kl = f"{result['kl']:.{digits}f} ± {result['kl_error']:.{digits}f}"
    return [f"{result['bits']:.2f}", kl, f"{result['top1_agreement']:.1%}", result["version"]]


def table(rows: list[list[str]], chart: Path) -> str:
    """It also draws them. Of two rows with the same name, the later counts."""
    latest = {(row[0], row[1]): row for row in rows}.values()
    ranked = sorted(latest, key=lambda row: (float(row[2]), row[3]))
    points = [
        quality_chart.Point(*row[:2], float(row[2]), float(row[3].split()[0])) for row in ranked
    ]
    quality_chart.draw(points, chart)
    caption = f"{report.processor()}; torch {version('torch')}."
    return f"{report.markdown_table(list(_HEADER), ranked)}\n\n{caption}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    file: dict[str, Any] = {"type": Path, "metavar": "FILE", "required": True}
    parser.add_argument("--calibrate", **file, help="the text to calibrate on")
    parser.add_argument("--text", **file, help="another text, to score")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="WORDS", help="the rows that hold any of these"
    )
    parser.add_argument("--publish", action="store_true", help="replace these rows in docs/")
    options = parser.parse_args()
    try:
        sums = [
            f"{zlib.crc32(path.read_bytes()):08x}" for path in (options.calibrate, options.text)
        ]
    except OSError as error:
        parser.error(str(error))
    prefix = f"quality/{'-'.join(sums)}"
    rows = {
        " ".join(key): (*key, m) for key, m in rows_of(Methods(options.calibrate, prefix)).items()
    }
    chosen: dict[str, Any] = {}
    for words in options.only:
        if not (found := {name: row for name, row in rows.items() if words in name}):
            parser.error(f"--only {words!r} matches none of: {'; '.join(rows)}")
        chosen |= found

    measured = []
    for name, (method, kind, make) in chosen.items():
        path = cached(f"{prefix}/{name}.json", partial(measure, method, make, options.text, prefix))
        result = json.loads(path.read_text())
        measured.append([method, kind, *cells(result)])
        print(*measured[-1], f"made in {result['seconds']:.0f} s", sep=" | ", flush=True)
    report.OUT.mkdir(parents=True, exist_ok=True)
    (report.OUT / "quality.md").write_text(table(measured, report.OUT / "quality.png") + "\n")
    if options.publish:
        old = report.rows_in(report.published().get(SECTION, ""))
        report.publish({SECTION: table(old + measured, report.PAGE.with_name("quality.png"))}, [])
    print(f"The table and the chart are in {report.OUT}.")


if __name__ == "__main__":
    main()
