"""A mixture of experts beside the dense model that reads the same bytes for each token.

Both have random weights and the layers of Qwen3-30B-A3B, with fewer experts to choose from.
Prints the rows of a Markdown table.
"""

from __future__ import annotations

import argparse
import copy
import functools
from typing import Any

import torch
import transformers
from timing import reuse_freed_memory, time_in_turns

from fewbits.fp_quant import quantize_model, set_activations

EXPERTS, ACTIVE, WIDTH = 32, 8, 768
SHAPES: dict[str, Any] = {
    "vocab_size": 256,
    "hidden_size": 2048,
    "intermediate_size": ACTIVE * WIDTH,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_hidden_layers": 1,
}


def build(config: Any, layers: int) -> Any:
    """One layer is made and quantized, and the others are copies in memory of their own."""
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    quantize_model(model, "nvfp4", scales="absmax", progress=False)
    stack = model.model.layers
    stack.extend(copy.deepcopy(stack[0]) for _ in range(layers - 1))
    model.config.num_hidden_layers = layers
    if hasattr(model.config, "layer_types"):
        model.config.layer_types *= layers
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="enough to overflow the caches")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 256], help="in one pass")
    options = parser.parse_args()
    reuse_freed_memory()
    torch.manual_seed(0)
    routing = {"num_experts": EXPERTS, "num_experts_per_tok": ACTIVE}
    configs = {
        "experts": transformers.Qwen3MoeConfig(**SHAPES, **routing, moe_intermediate_size=WIDTH),
        "dense": transformers.Qwen3Config(**SHAPES),
    }
    models = {name: build(config, options.layers) for name, config in configs.items()}
    print("| Tokens | Activations | Experts, ms | Dense, ms | Ratio |\n" + "| --- " * 5 + "|")
    for tokens in options.tokens:
        ids = torch.randint(SHAPES["vocab_size"], (1, tokens))
        for activations in None, "int8":
            passes: dict[str, Any] = {
                name: functools.partial(set_activations(model, activations), ids, use_cache=False)
                for name, model in models.items()
            }
            with torch.inference_mode():
                sparse, dense = time_in_turns(passes, rounds=15).values()
            times = f"{sparse:.1f} | {dense:.1f} | {sparse / dense:.2f}"
            print(f"| {tokens} | {activations or 'exact'} | {times} |", flush=True)


if __name__ == "__main__":
    main()
