"""Whole models: the speed of generation, and perplexity."""

from __future__ import annotations

import contextlib
import copy
import functools
import statistics
import tempfile
from typing import Any

import demo
import torch
import transformers
from kernel_benchmarks import bitsandbytes_layer, torchao_nvfp4
from limits import limit
from llama import Llama
from timing import Times

from fewbits.fp_quant import QuantizedTensor, quantize_model
from fewbits.fp_quant.hf import fast_decoding, load_pretrained, save_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M"
WINDOWS, TOKENS = 16, 16
WITH_LM_HEAD = {"lm_head": "nvfp4", "*": "nvfp4"}
# The shapes of Llama 3.2 1B.
BILLION = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)


def _load(dtype: torch.dtype) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)


def _quantized(model: Any, scheme: Any, **options: Any) -> Any:
    model = copy.deepcopy(model)
    quantize_model(model, scheme, progress=False, **options)
    return model


def _layer_names(model: Any) -> list[str]:
    """The layers that we quantize, so that baselines get the same ones."""
    modules = _quantized(model, "fp8", scales="absmax").named_modules()
    return [n for n, m in modules if isinstance(getattr(m, "weight", None), QuantizedTensor)]


def _as_the_command_loads_it(model: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        save_pretrained(model, f"{folder}/model")
        return load_pretrained(f"{folder}/model")


def _decoding_fast(model: Any, prompt: torch.Tensor, tokens: int) -> float:
    with fast_decoding(model):
        return demo.seconds_per_token(model, prompt, tokens)


def _generation(dense: Any, others: dict[str, Any], rounds: int) -> Times:
    """Milliseconds for each token."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = torch.tensor([tokenizer("Gravity is the force that").input_ids])
    ours = _as_the_command_loads_it(_quantized(dense, WITH_LM_HEAD))
    models = {"torch bf16": dense, "fewbits nvfp4, usual decoding": ours, **others}
    clocks = {name: functools.partial(demo.seconds_per_token, m) for name, m in models.items()}
    clocks["fewbits nvfp4"] = functools.partial(_decoding_fast, ours)
    clocks["torch bf16, fast decoding"] = functools.partial(_decoding_fast, dense)
    with contextlib.ExitStack() as stack:
        expected = dense(prompt).logits[0, -1].float()
        for scheme in "nvfp4", "q4_0":
            baseline = stack.enter_context(contextlib.closing(Llama(dense, scheme)))
            likeness = torch.stack([expected, torch.tensor(baseline.logits(prompt))]).corrcoef()[
                0, 1
            ]
            if not likeness > 0.5:
                raise RuntimeError(f"llama.cpp's {scheme} logits correlate by only {likeness:.2f}.")
            clocks[f"llama.cpp {scheme}"] = baseline.seconds_per_token
        with torch.inference_mode():
            turns = [
                {n: clock(prompt, TOKENS) for n, clock in clocks.items()} for _ in range(rounds)
            ]
    times = {name: 1e3 * statistics.median(turn[name] for turn in turns) for name in clocks}
    return times | limit(demo.size_of(ours))


def small_generation() -> Times:
    dense = _load(torch.bfloat16)
    baseline = copy.deepcopy(dense)
    for name in _layer_names(dense):
        baseline.set_submodule(name, bitsandbytes_layer(baseline.get_submodule(name).weight.data))
    others = {"torch fp32": _load(torch.float32), "bitsandbytes nf4": baseline}
    return _generation(dense, others, rounds=7)


def large_generation() -> Times:
    torch.manual_seed(0)
    dense = transformers.AutoModelForCausalLM.from_config(BILLION, dtype=torch.bfloat16)
    return _generation(dense.eval(), {}, rounds=5)


def perplexities(text: str) -> dict[str, float]:
    windows = demo.windows_of(text, transformers.AutoTokenizer.from_pretrained(MODEL), WINDOWS)
    dense = _load(torch.float32)
    results = {"unquantized": demo.perplexity(dense, windows)}
    for scheme in "nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8":
        results[f"fewbits {scheme}"] = demo.perplexity(_quantized(dense, scheme), windows)
    for scheme in "nvfp4", "mxfp6":
        model = _quantized(dense, WITH_LM_HEAD | {"lm_head": scheme})
        results[f"fewbits nvfp4, lm_head in {scheme}"] = demo.perplexity(model, windows)
    for scheme in "nvfp4", "mxfp4":
        model = _quantized(dense, scheme, scales="absmax")
        results[f"fewbits {scheme} absmax"] = demo.perplexity(model, windows)
    for name in _layer_names(dense):
        weight = dense.get_submodule(name).weight
        weight.data = torchao_nvfp4(weight.data).dequantize(torch.float32)
    return results | {"torchao nvfp4": demo.perplexity(dense, windows)}
