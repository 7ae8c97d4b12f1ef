"""What rounding the activations costs: the KL divergence from the same weights with exact inputs.

Prints the rows of a Markdown table.
"""

from __future__ import annotations

import argparse
import copy
from typing import get_args

import torch
import transformers

from fewbits.fp_quant import quantize_model, set_activations
from fewbits.fp_quant._cli.data.files import read_text
from fewbits.fp_quant._cli.data.windows import windows_of
from fewbits.fp_quant._quality.evaluate import evaluate_all
from fewbits.kernels import Activations


def main() -> None:
    parser, formats = argparse.ArgumentParser(description=__doc__), get_args(Activations)
    parser.add_argument("--text", type=read_text, metavar="FILE", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens")
    parser.add_argument("--activations", nargs="+", choices=formats, default=formats)
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    windows = windows_of(options.text, tokenizer, options.windows)
    exact = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    quantize_model(exact, {"lm_head": "nvfp4", "*": "nvfp4"}, progress=False)
    models = [set_activations(copy.deepcopy(exact), name) for name in options.activations]
    results = evaluate_all(exact, models, [window[None] for window in windows])
    print("| Activations | KL divergence | Top-1 agreement |\n| --- | --- | --- |")
    for name, result in zip(options.activations, results, strict=True):
        print(f"| `{name}` | {result.kl:.4f} | {result.top1_agreement:.1%} |")


if __name__ == "__main__":
    main()
