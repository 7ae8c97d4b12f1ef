"""Measures fp-quant beside its baselines, and writes the tables and the chart."""

from __future__ import annotations

import argparse
import functools
import logging
import os
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import demo
import kernel_benchmarks
import linear_benchmarks
import llama
import memory
import model_benchmarks
import prepared
import report
import timing
import torch

from fewbits.kernels._backends.cpu import extension as _native_library

# The package behind each baseline's name.
PACKAGES = {
    "ggml": "llama-cpp-python",
    "llama.cpp": "llama-cpp-python",
    "onnxruntime": "onnxruntime",
    "bitsandbytes": "bitsandbytes",
    "torchao": "torchao",
}
Tables = dict[str, Callable[[], dict[Any, Any]]]


def kernel_tables(isa: _native_library.Isa) -> Tables:
    tables: Tables = {
        report.ONE_ROW: functools.partial(linear_benchmarks.square, 1),
        report.FEW_ROWS: functools.partial(linear_benchmarks.square, 8),
        report.MANY_ROWS: functools.partial(linear_benchmarks.square, 512),
        report.WITH_AVX2: linear_benchmarks.with_avx2,
    }
    if isa <= _native_library.Isa.AVX2:
        del tables[report.WITH_AVX2]
    for shape in linear_benchmarks.SHAPES:
        name = f"{report.BY_ROWS}, {shape[0]}x{shape[1]}"
        tables[name] = functools.partial(linear_benchmarks.by_rows, shape)
    return tables | {
        report.QUANTIZE_4: kernel_benchmarks.quantize_blocks,
        report.QUANTIZE_8: kernel_benchmarks.quantize_fp8,
        report.DEQUANTIZE: kernel_benchmarks.dequantize,
        report.GROWTH: kernel_benchmarks.growth,
    }


def model_tables(text: str | None) -> Tables:
    works = {
        "one token": model_benchmarks.one_token,
        report.PROMPT: model_benchmarks.prompt,
        report.LONG: model_benchmarks.long_context,
        report.BATCH: model_benchmarks.eight_sequences,
    }
    tables: Tables = {
        f"{model}, {work}": functools.partial(measure, model)
        for work, measure in works.items()
        for model in (prepared.SMALL, prepared.LARGE)
    }
    if os.environ.get(_native_library.ISA_VARIABLE) == "avx2":
        if (theirs := llama.instruction_set()) != "AVX2":
            sys.exit(f"llama.cpp was built with {theirs}. `nox -s bench-avx2` builds it with AVX2.")
        return {name + report.FORCED: measure for name, measure in tables.items()}
    tables[report.EXPERTS] = model_benchmarks.experts
    if text is not None:
        tables[report.PERPLEXITY] = functools.partial(model_benchmarks.perplexities, text)
    if sys.platform == "linux":
        tables[report.MEMORY] = memory.measure
        tables[report.DECODING_MEMORY] = memory.while_decoding
    return tables


def caption(table: str, isa: _native_library.Isa, of_models: bool) -> str:
    packages = ["torch", *(package for name, package in PACKAGES.items() if name in table)]
    packages += ["transformers"] if of_models else []
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    return f"{report.processor()}, {isa.name}, {torch.get_num_threads()} threads; {versions}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=demo.read_text, metavar="FILE", help="for perplexity")
    parser.add_argument(
        "--only",
        nargs="+",
        default=[""],
        metavar="WORDS",
        help="run only 'kernels', 'models', or the tables whose names hold any of these",
    )
    parser.add_argument("--publish", action="store_true", help="replace these tables in docs/")
    options = parser.parse_args()
    library = _native_library.load()
    if isinstance(library, str):
        sys.exit(f"There is nothing to measure, because {library}.")

    kernels, models = kernel_tables(library.isa), model_tables(options.text)
    tables, chosen = kernels | models, set[str]()
    for words in options.only:
        named = [name for name in tables if words.lower() in name.lower()]
        if not (found := {"kernels": kernels, "models": models}.get(words, named)):
            parser.error(f"--only {words!r} matches none of: {'; '.join(tables)}")
        chosen.update(found)
    if options.text is None and chosen.issuperset(models):
        print("Perplexity is left out, because there is no --text.")

    logging.disable()  # Inductor logs whole graphs when a baseline does not compile
    timing.reuse_freed_memory()
    torch.set_grad_enabled(False)
    results, sections, order = {}, {}, [*kernels, *model_tables("")]
    if order[-1].endswith(report.FORCED):  # these go to the end of the page
        order = []
    for name in filter(chosen.__contains__, tables):
        start = time.perf_counter()
        results[name] = tables[name]()
        table = report.table(name, results[name])
        sections[name] = f"{table}\n\n{caption(table, library.isa, name in models)}"
        print(f"{name}, in {time.perf_counter() - start:.0f} s\n{table}\n", flush=True)
        if options.publish:  # at once, so that a later failure loses nothing
            report.publish(sections, order)

    out = report.OUT
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.md").write_text(report.markdown(sections))
    report.draw_chart(sections, out / "speed.png")
    if options.publish:
        report.draw_chart(report.publish(sections, order), report.PAGE.with_name("speed.png"))
    print(f"{report.verdicts(results)}\n\nThe tables and the chart are in {out}.")


if __name__ == "__main__":
    main()
