"""The benchmarks' models. Their quantized files are made once, and kept in the user's cache."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from fewbits.fp_quant import quantize_model, set_activations
from fewbits.fp_quant.hf import load_pretrained, save_pretrained

SMALL, LARGE, SPARSE, ACTIVE = "SmolLM2", "Llama of 1B", "experts", "dense"
HUB_NAME = "HuggingFaceTB/SmolLM2-135M"
WITH_LM_HEAD = {"lm_head": "nvfp4", "*": "nvfp4"}
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fewbits-bench")

_QWEN: dict[str, Any] = {
    "vocab_size": 32768,
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
_RANDOM = {
    # The shapes of Llama 3.2 1B.
    LARGE: transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ),
    SPARSE: transformers.Qwen3MoeConfig(
        **_QWEN, num_experts=64, num_experts_per_tok=8, moe_intermediate_size=384
    ),
    ACTIVE: transformers.Qwen3Config(**_QWEN, intermediate_size=8 * 384),
}


def unquantized(name: str, dtype: torch.dtype = torch.bfloat16) -> Any:
    if name == SMALL:
        return transformers.AutoModelForCausalLM.from_pretrained(HUB_NAME, dtype=dtype)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(_RANDOM[name], dtype=dtype)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    # Drawing a billion numbers would take longer than the benchmark, so they come from a pool.
    generator, period = torch.Generator().manual_seed(0), 1_000_003
    pool = (0.02 * torch.randn(2 * period, generator=generator)).to(dtype)
    for parameter in model.parameters():
        for piece in parameter.data.view(-1).split(period):
            start = int(torch.randint(period, (), generator=generator))
            piece.copy_(pool[start : start + len(piece)] + (parameter.ndim == 1))
    return model.eval()


def cached(name: str, write: Callable[[Path], object]) -> Path:
    path = CACHE / name.replace(" ", "-")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            write(Path(folder, path.name))
            Path(folder, path.name).rename(path)
    return path


def folder(name: str) -> Path:
    def write(path: Path) -> None:
        quantize_model(model := unquantized(name), WITH_LM_HEAD, progress=False)
        save_pretrained(model, path)

    return cached(name, write)


def quantized(name: str, activations: Any = "int8") -> Any:
    """As the command loads it."""
    model = load_pretrained(folder(name))
    set_activations(model, activations)
    return model
