"""Measures fp-quant beside its baselines, and writes the tables and the chart."""

from __future__ import annotations

import argparse
import functools
import logging
import platform
import re
import shutil
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import demo
import kernel_benchmarks
import limits
import memory
import model_benchmarks
import report
import timing
import torch

from fewbits.kernels._backends.cpu import extension as _native_library

ROOT = Path(__file__).parents[3]
RESULTS_HEADING = "## Results\n\n"


def processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    match = re.search(r"cpu family\s*: (\d+)\s+model\s*: (\d+)\s+model name\s*: (.+)", text)
    return f"{match[3]} (family {match[1]}, model {match[2]})" if match else platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=demo.read_text, metavar="FILE", help="for perplexity")
    parser.add_argument("--only", default="", help="run only the work whose name holds this")
    parser.add_argument("--publish", action="store_true", help="put the results into docs/")
    options = parser.parse_args()
    if options.publish and (options.only or options.text is None):
        parser.error("--publish needs a whole run, with --text")
    library = _native_library.load()
    if isinstance(library, str):
        sys.exit(f"There is nothing to measure, because {library}.")

    work: dict[str, Callable[[], dict[Any, Any]]] = {
        report.ONE_ROW: functools.partial(kernel_benchmarks.linear, 1),
        report.FEW_ROWS: functools.partial(kernel_benchmarks.linear, 8),
        report.MANY_ROWS: functools.partial(kernel_benchmarks.linear, 512),
        **{
            f"{report.BY_ROWS}, {shape[0]}x{shape[1]}": functools.partial(
                kernel_benchmarks.linear_by_rows, shape
            )
            for shape in kernel_benchmarks.SHAPES
        },
        report.QUANTIZE_4: kernel_benchmarks.quantize_four_bits,
        report.QUANTIZE_8: kernel_benchmarks.quantize_fp8,
        report.DEQUANTIZE: kernel_benchmarks.dequantize,
        report.GENERATION: model_benchmarks.small_generation,
        report.LARGE_GENERATION: model_benchmarks.large_generation,
        report.GROWTH: kernel_benchmarks.growth,
    }
    if options.text is None:
        print("Perplexity is left out, because there is no --text.")
    else:
        work[report.PERPLEXITY] = functools.partial(model_benchmarks.perplexities, options.text)
    if sys.platform == "linux":
        work[report.MEMORY] = memory.measure
    chosen = [name for name in work if options.only.lower() in name.lower()]
    if not chosen:
        parser.error(f"--only {options.only!r} matches none of: {'; '.join(work)}")

    logging.disable()  # Inductor logs whole graphs when a baseline does not compile
    timing.reuse_freed_memory()
    torch.set_grad_enabled(False)
    results, hardware = {}, limits.Hardware()
    for name in chosen:
        print(f"Measuring: {name}", flush=True)
        results[name] = work[name]()
        hardware.measure()
    results = hardware.resolve(results)

    packages = "torch", "torchao", "bitsandbytes", "llama-cpp-python", "transformers"
    machine = (
        f"{processor()}, {library.isa.name}, {torch.get_num_threads()} threads; "
        f"{', '.join(f'{name} {version(name)}' for name in packages)}. The limits are "
        f"{hardware.bandwidth / 1e6:.0f} GB/s and {hardware.arithmetic / 1e6:.0f} GFLOPS."
    )
    tables = report.markdown(results, machine)
    verdicts = report.verdicts(results, library.isa >= _native_library.Isa.AVX512)
    out = ROOT / "build" / "bench"
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.md").write_text(tables)
    report.draw_chart(results, machine, out / "speed.png")
    print(f"\n{tables}\n{verdicts}\n\nThe tables and the chart are in {out}.")
    if options.publish:
        page = ROOT / "docs" / "benchmarks.md"
        page.write_text(page.read_text().partition(RESULTS_HEADING)[0] + RESULTS_HEADING + tables)
        shutil.copy(out / "speed.png", ROOT / "docs")


if __name__ == "__main__":
    main()
