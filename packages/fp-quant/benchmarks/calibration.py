"""KL and perplexity with and without calibration, and the time that calibration takes.

Prints one row of a Markdown table for each method and scheme.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from fewbits.fp_quant import evaluate, quantize_model
from fewbits.fp_quant._cli.data.files import read_text
from fewbits.fp_quant._cli.data.windows import windows_of


def rounded(model: Any, scheme: str, windows: torch.Tensor) -> None:
    quantize_model(model, scheme, progress=False)


def calibrated(model: Any, scheme: str, windows: torch.Tensor) -> None:
    quantize_model(model, scheme, calibration=windows.split(1), progress=False)


METHODS: dict[str, Callable[[Any, str, torch.Tensor], None]] = {
    "unquantized": lambda *_: None,
    "rounded": rounded,
    "calibrated": calibrated,
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    text = {"type": read_text, "metavar": "FILE", "required": True}
    parser.add_argument("--calibrate", **text, help="the text to calibrate on")
    parser.add_argument("--text", **text, help="another text, for perplexity on 16 windows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--windows", type=int, default=32, help="of 512 tokens, to calibrate on")
    parser.add_argument("--schemes", nargs="+", default=["nvfp4", "mxfp4"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS])
    options = parser.parse_args()
    if options.windows < 1:
        parser.error("--windows must be 1 or more")
    return options


def main() -> None:
    options = parse_options()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    samples = windows_of(options.calibrate, tokenizer, options.windows)
    test = windows_of(options.text, tokenizer, 16)
    print(f"{options.model}, {samples.numel()} tokens, {torch.get_num_threads()} threads\n")
    print("| Method | Scheme | KL | Perplexity | Seconds |\n| --- | --- | --- | --- | --- |")
    original = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    for method in options.methods:
        for scheme in ["fp32"] if method == "unquantized" else options.schemes:
            model = transformers.AutoModelForCausalLM.from_pretrained(
                options.model, dtype=torch.float32
            )
            start = time.perf_counter()
            METHODS[method](model, scheme, samples)
            seconds = time.perf_counter() - start
            score = evaluate(original, model, test.split(1))
            row = method, scheme, f"{score.kl:.4f}", f"{score.perplexity:.2f}", f"{seconds:.1f}"
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
