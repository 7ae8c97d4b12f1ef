"""SmolLM2 through transformers: the speed of generation, and perplexity."""

from __future__ import annotations

import copy
import statistics
from typing import Any

import demo
import torch
import transformers
from kernel_races import bitsandbytes_layer, torchao_nvfp4
from timing import Times

from fewbits.fp_quant import QuantizedTensor, quantize_model

MODEL = "HuggingFaceTB/SmolLM2-135M"
WINDOWS = 16


def _load(dtype: torch.dtype) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)


def _quantized(model: Any, scheme: str, **options: Any) -> Any:
    model = copy.deepcopy(model)
    quantize_model(model, scheme, progress=False, **options)
    return model


def _layer_names(model: Any) -> list[str]:
    """The layers that we quantize, so that peers get the same ones."""
    modules = _quantized(model, "fp8", scales="absmax").named_modules()
    return [n for n, m in modules if isinstance(getattr(m, "weight", None), QuantizedTensor)]


def generation() -> Times:
    """Milliseconds for each token."""
    dense = _load(torch.bfloat16)
    peer = copy.deepcopy(dense)
    for name in _layer_names(dense):
        peer.set_submodule(name, bitsandbytes_layer(peer.get_submodule(name).weight.data))
    models = {
        "torch bf16": dense,
        "torch fp32": _load(torch.float32),
        "bitsandbytes nf4": peer,
        "fewbits nvfp4": _quantized(dense, "nvfp4"),
        "fewbits mxfp4": _quantized(dense, "mxfp4"),
    }
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = torch.tensor([tokenizer("Gravity is the force that").input_ids])
    rounds = [
        {n: demo.seconds_per_token(m, prompt, 16) for n, m in models.items()} for _ in range(15)
    ]
    return {name: 1e3 * statistics.median(times[name] for times in rounds) for name in models}


def perplexities(text: str) -> dict[str, float]:
    windows = demo.windows_of(text, transformers.AutoTokenizer.from_pretrained(MODEL), WINDOWS)
    dense = _load(torch.float32)
    results = {"unquantized": demo.perplexity(dense, windows)}
    for scheme in "nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8":
        results[f"fewbits {scheme}"] = demo.perplexity(_quantized(dense, scheme), windows)
    for scheme in "nvfp4", "mxfp4":
        model = _quantized(dense, scheme, scales="absmax")
        results[f"fewbits {scheme} absmax"] = demo.perplexity(model, windows)
    for name in _layer_names(dense):
        weight = dense.get_submodule(name).weight
        weight.data = torchao_nvfp4(weight.data).dequantize(torch.float32)
    return results | {"torchao nvfp4": demo.perplexity(dense, windows)}
