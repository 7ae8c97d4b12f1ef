"""fewbits-quant eval."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math
from typing import Any

from torch import nn
from tqdm.auto import tqdm

from .._model.report import in_units
from .._quality.evaluate import evaluate_all
from ..hf._loading import Source
from . import plot
from .data.windows import context_of, inputs_for, iter_windows, python_manual
from .measures import bits_of, size_of
from .output import Result, table

# The field, its heading, and the least decimals and the format type of its value and its error.
_COLUMNS = (
    ("kl", "KL divergence", 4, "f"),
    ("top1_agreement", "top-1 agreement", 2, "%"),
    ("perplexity", "perplexity", 2, "f"),
    ("cosine", "cosine similarity", 5, "f"),
)
_MOST_DECIMALS = 8


def _check_comparable(original: Source, vocabulary: dict[str, int], other: Source) -> None:
    kinds = [type(source.skeleton).__name__ for source in (other, original)]
    if other.skeleton.can_generate() != original.skeleton.can_generate():
        raise ValueError(f"{other.name!r} is a {kinds[0]}, but {original.name!r} is a {kinds[1]}.")
    with contextlib.suppress(FileNotFoundError):  # a folder of weights alone
        own = other.tokenizer().get_vocab()
        if differences := own.items() ^ vocabulary.items():
            token = min(differences)[0]
            raise ValueError(
                f"{other.name!r} has another vocabulary than {original.name!r}, so their "
                f"predictions cannot be compared. The token {token!r} is number "
                f"{own.get(token, 'none')} in one and {vocabulary.get(token, 'none')} in the other."
            )


def _cell(row: dict[str, Any], column: tuple[str, str, int, str]) -> str:
    field, _, decimals, kind = column
    value, error = row[field], row[f"{field}_error"]
    if value is None:
        return "not finite"
    if 0 < (size := error or value) < 1 and kind == "f":  # or 8-bit models would all show zeros
        decimals = max(decimals, min(math.ceil(-math.log10(size)), _MOST_DECIMALS))
    return " +- ".join(f"{number:.{decimals}{kind}}" for number in [value, *filter(None, [error])])


def _row(name: str, size: dict[str, float], measures: dict[str, float | None]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    finite = {
        field: value if value is not None and math.isfinite(value) else None
        for field, value in measures.items()
        if not field.startswith("original")
    }
    return {"model": name, **size, **finite}


def _evaluate(options: argparse.Namespace) -> tuple[Result, list[str]]:
    """The result, and the measures that apply to these models."""
    sources = [
        Source(name, options.trust_remote_code, options.allow_pickle)
        for name in (options.model, *options.models)
    ]
    original, tokenizer = sources[0], sources[0].tokenizer()
    for other in sources[1:]:
        _check_comparable(original, tokenizer.get_vocab(), other)
    context = min(filter(None, (context_of(source.config) for source in sources)), default=None)
    windows = iter_windows(options.text or python_manual(), tokenizer, options.windows, context)
    inputs = inputs_for(original.skeleton, windows, "Measure it in Python, with evaluate().")
    models, sizes = [], []
    for source in sources:
        model = source.load()
        sizes.append({"bytes": size_of(model), "bits": bits_of(model)})
        model.config.use_cache = False
        if options.dtype == "float32":
            nn.Module.float(model)  # transformers refuses to cast a quantized model
        models.append(model.to(options.device))
    with tqdm(inputs, "Scoring", options.windows, unit="window", disable=options.quiet) as bar:
        scores = evaluate_all(models[0], models, bar)

    columns = [column for column in _COLUMNS if getattr(scores[0], column[0]) is not None]
    rows = [
        _row(source.name, size, dataclasses.asdict(score))
        for source, size, score in zip(sources, sizes, scores, strict=True)
    ]
    cells = [["model", "size", "bits", *(column[1] for column in columns)]]
    for row in rows:
        size = in_units(row["bytes"]), f"{row['bits']:.2f}"
        cells.append([row["model"], *size, *(_cell(row, column) for column in columns)])
    data = {"original": rows[0], "models": rows[1:], "tokens": scores[0].tokens}
    text = f"{table(cells)}\nScored on {scores[0].tokens} tokens, with standard errors."
    return Result(data, text), [column[0] for column in columns]


def run(options: argparse.Namespace) -> Result:
    if options.plot is None:
        return _evaluate(options)[0]
    with plot.plotting(options.plot, options.force) as draw:
        result, fields = _evaluate(options)
        rows = [result.data["original"], *result.data["models"]]
        draw(f"Compared with {options.model}", rows, "model", ["bytes", *fields])
    return Result(
        result.data | {"plot": str(options.plot)},
        f"{result.text} The plot is {str(options.plot)!r}.",
    )
