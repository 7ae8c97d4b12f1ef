"""The KL divergence and the time of convert's recipes, as one row of a Markdown table for each."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from typing import Any

RECIPES = {
    "rounded": [],
    "calibrated": ["--calibrate={calibrate}"],
    "self-calibrated": ["--self-calibrate"],
    "budget": ["--calibrate={calibrate}", "--bits={bits}"],
    "distilled": ["--calibrate={calibrate}", "--distill={steps}"],
}


def command(*arguments: str) -> Any:
    words = [sys.executable, "-P", "-m", "fewbits.fp_quant", *arguments, "--json"]
    return json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calibrate", metavar="FILE", required=True, help="the text to learn from")
    parser.add_argument("--text", metavar="FILE", required=True, help="another text, to score")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--bits", type=float, default=5.5)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=[*RECIPES])
    options = parser.parse_args()
    print("| Recipe | Bits | KL | Top-1 agreement | Perplexity | Seconds |\n" + "| --- " * 6 + "|")
    for recipe in options.recipes:
        with tempfile.TemporaryDirectory() as out:
            flags, start = (f.format_map(vars(options)) for f in RECIPES[recipe]), time.monotonic()
            command("convert", options.model, out, *flags)
            seconds = time.monotonic() - start
            (row,) = command("eval", options.model, out, "--text", options.text)["models"]
        cells = "{bits:.2f} | {kl:.4f} | {top1_agreement:.1%} | {perplexity:.2f}".format_map(row)
        print(f"| {recipe} | {cells} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
