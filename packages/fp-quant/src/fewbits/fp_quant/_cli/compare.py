"""fewbits-quant compare."""

from __future__ import annotations

import argparse
import copy
import math
import statistics
from typing import Any

import torch
from tqdm.auto import tqdm

from .._model.quantize import quantize_model
from .._model.report import in_units
from .._quality.evaluate import evaluate_all
from .._validation import name_of
from ..hf._loading import Source
from . import plot
from .data.windows import context_of, is_causal, python_manual, windows_of
from .measures import seconds_per_token, size_of
from .output import Result, table

_SCHEMES = "nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8"
_PLOTTED = ["bytes", "tokens_per_second", "perplexity", "kl_divergence"]
_ROUNDS, _PROMPT_TOKENS, _TIMED_TOKENS = 3, 8, 16


def _check_model(source: Source) -> None:
    if source.checkpoint.method is not None:
        raise ValueError(f"{source.name!r} is quantized already. Compare needs the original.")
    model = source.skeleton
    if not is_causal(model):
        raise ValueError(f"Compare needs a causal language model, not a {type(model).__name__}.")


def _variants(original: Any, schemes: list[str], quiet: bool) -> dict[str, Any]:
    models = {name_of(original.dtype): original}
    for scheme in schemes:
        # The copies share every tensor that is not quantized.
        models[scheme] = copy.deepcopy(original, {id(p): p for p in original.parameters()})
        quantize_model(models[scheme], scheme, progress=not quiet)
    return models


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _shown(value: float | None, decimals: int) -> str:
    return "not finite" if value is None else f"{value:.{decimals}f}"


def run(options: argparse.Namespace) -> Result:
    with plot.plotting(options.plot, options.force) as draw:
        result = _compare(options)
        draw(result.data["model"], result.data["schemes"], "scheme", _PLOTTED)
    return result


def _compare(options: argparse.Namespace) -> Result:
    source = Source(options.model, options.trust_remote_code, options.allow_pickle)
    _check_model(source)
    text, context = options.text or python_manual(), context_of(source.config)
    windows = windows_of(text, source.tokenizer(), options.windows, context).to(options.device)
    schemes = list(dict.fromkeys(map(str, options.scheme or _SCHEMES)))
    models = _variants(source.load().to(options.device), schemes, options.quiet)

    sizes = [size_of(model) for model in models.values()]
    prompt = windows[:1, :_PROMPT_TOKENS]
    # In turns, so that a busy moment slows every scheme alike.
    rounds = [
        [seconds_per_token(model, prompt, _TIMED_TOKENS) for model in models.values()]
        for _ in tqdm(range(_ROUNDS), "Timing", unit="round", disable=options.quiet)
    ]
    # With fp32 activations, so that only the weights differ.
    wide = [model.to(torch.float32) for model in models.values()]
    inputs = tqdm(windows.split(1), "Scoring", unit="window", disable=options.quiet)
    scores = evaluate_all(wide[0], wide, inputs)

    rows: list[dict[str, Any]] = [
        {
            "scheme": name,
            "bytes": size,
            "tokens_per_second": 1 / statistics.median(times),
            "perplexity": _finite(score.perplexity),
            "kl_divergence": _finite(score.kl),
        }
        for name, size, score, *times in zip(models, sizes, scores, *rounds, strict=True)
    ]
    cells = [["scheme", "size", "tokens/s", "perplexity", "KL divergence"]]
    for row in rows:
        quality = _shown(row["perplexity"], 2), _shown(row["kl_divergence"], 4)
        cells.append(
            [row["scheme"], in_units(row["bytes"]), f"{row['tokens_per_second']:.1f}", *quality]
        )
    setting = {"tokens": windows.numel(), "threads": torch.get_num_threads()}
    return Result(
        {"model": source.name, **setting, "plot": str(options.plot), "schemes": rows},
        f"{table(cells)}\nScored on {setting['tokens']} tokens. The plot is {str(options.plot)!r}.",
    )
