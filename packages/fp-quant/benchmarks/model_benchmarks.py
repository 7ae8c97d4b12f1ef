"""Whole models: the speed of generation, and perplexity."""

from __future__ import annotations

import contextlib
import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import demo
import prepared
import torch
import transformers
from kernel_benchmarks import bitsandbytes_layer, torchao_nvfp4
from limits import limit
from llama import Llama, gguf_file
from prepared import ACTIVE, HUB_NAME, SMALL, SPARSE, WITH_LM_HEAD
from timing import Times
from torch import Tensor

from fewbits.fp_quant import QuantizedTensor, evaluate, quantize_model
from fewbits.fp_quant._cli.measures import timed_generate
from fewbits.fp_quant.hf import fast_decoding

WINDOWS, TOKENS = 16, 16
OURS, EXACT_INPUTS = "fewbits nvfp4, int8", "fewbits nvfp4"
Clocks = dict[str, Callable[[], float]]


def _quantized(model: Any, scheme: Any, **options: Any) -> Any:
    model = copy.deepcopy(model)
    quantize_model(model, scheme, progress=False, **options)
    return model


def _layer_names(model: Any) -> list[str]:
    """The layers that we quantize, so that baselines get the same ones."""
    modules = _quantized(model, "fp8", scales="absmax").named_modules()
    return [n for n, m in modules if isinstance(getattr(m, "weight", None), QuantizedTensor)]


def _prompt(sequences: int, length: int) -> Tensor:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(HUB_NAME)
    tokens = tokenizer(
        demo.python_manual()[: 10 * sequences * length + 99], verbose=False
    ).input_ids
    return torch.tensor(tokens[: sequences * length]).view(sequences, length) % 32768


class _Generator:
    """A transformers model with the methods of ``Llama``. Every call goes through ``generate``."""

    def __init__(self, model: Any, prompt: Tensor, served: Any = None) -> None:
        self._model, self._prompt, self._served = model, prompt, served

    def _generate(self, tokens: Tensor, count: int, **options: Any) -> list[float]:
        """The times at which the prompt and then each new token were streamed."""
        self._output, times = timed_generate(self._model, tokens, count, **options)
        if self._served is not None and self._served.reason:
            raise RuntimeError(f"The native path was not taken, because {self._served.reason}.")
        return times

    def seconds_for_prompt(self) -> float:
        start = time.perf_counter()
        self._generate(self._prompt, 1, output_logits=True)
        self.logits = self._output.logits[0]
        return time.perf_counter() - start

    read_prompt = seconds_for_prompt

    def seconds_per_token(self, tokens: int) -> float:
        if self._served is None:  # these are many times slower
            tokens = max(tokens // 4, 2)
        cache = {n: v for n, v in self._output.items() if isinstance(v, transformers.Cache)}
        times = self._generate(self._output.sequences, tokens + 1, **cache)
        return (times[-1] - times[1]) / tokens


def _medians(clocks: Clocks, rounds: int) -> Times:
    turns = [{name: clock() for name, clock in clocks.items()} for _ in range(rounds)]
    return {name: 1e3 * statistics.median(turn[name] for turn in turns) for name in clocks}


@contextlib.contextmanager
def _native(model: Any, prompt: Tensor) -> Iterator[_Generator]:
    with fast_decoding(model, exact=False) as served:
        yield _Generator(model, prompt, served)


def _others(name: str, prompt: Tensor, stack: contextlib.ExitStack) -> dict[str, _Generator]:
    """What a user of PyTorch might run instead."""
    dense, bitwise = prepared.unquantized(name), prepared.quantized(name, None)
    stack.enter_context(fast_decoding(bitwise))
    models = {"torch bf16": dense, "fewbits nvfp4, bitwise decoding": bitwise}
    if name == SMALL:
        models["fewbits nvfp4, usual decoding"] = prepared.quantized(name, None)
        models["torch fp32"] = prepared.unquantized(name, torch.float32)
        baseline = models["bitsandbytes nf4"] = copy.deepcopy(dense)
        for layer in _layer_names(dense):
            weight = baseline.get_submodule(layer).weight.data
            baseline.set_submodule(layer, bitsandbytes_layer(weight))
    return {label: _Generator(model, prompt) for label, model in models.items()}


def _beside_llama_cpp(
    name: str, prompt: Tensor, *, decodes: bool, exact_inputs: bool = True, others: bool = False
) -> Times:
    """Milliseconds for the prompt, or for each step after it."""
    rounds, tokens = (7, TOKENS) if name == SMALL else (5 if decodes else 3, TOKENS // 4)
    with contextlib.ExitStack() as stack, torch.inference_mode():
        with torch.inference_mode(False):
            ours = {OURS: prepared.quantized(name)}
            ours |= {EXACT_INPUTS: prepared.quantized(name, None)} if exact_inputs else {}
            runners: dict[str, Any] = {**_others(name, prompt, stack)} if others else {}
            schemes = ("q4_0", "nvfp4") if others and name == SMALL else ("q4_0",)
            files = {scheme: gguf_file(name, scheme) for scheme in schemes}
        runners |= {n: stack.enter_context(_native(model, prompt)) for n, model in ours.items()}
        for scheme, path in files.items():
            for flash in False, True:
                baseline = Llama(path, prompt, rounds * TOKENS, flash_attention=flash)
                runners[f"llama.cpp {scheme}/{flash}"] = stack.enter_context(
                    contextlib.closing(baseline)
                )
        for runner in runners.values():
            runner.read_prompt()
        for label, runner in runners.items():
            pair = [torch.as_tensor(each.logits[-1]) for each in (runner, runners[OURS])]
            if not (likeness := torch.stack(pair).corrcoef()[0, 1]) > 0.5:
                raise RuntimeError(f"The logits of {label} correlate with ours by {likeness:.2f}.")
        clocks = {
            label: functools.partial(r.seconds_per_token, tokens)
            if decodes
            else r.seconds_for_prompt
            for label, r in runners.items()
        }
        times = _medians(clocks, rounds)
    for scheme in files:  # with or without flash attention, whichever is faster
        label = f"llama.cpp {scheme}"
        times[label] = min(times.pop(f"{label}/{flash}") for flash in (False, True))
    return times | limit(demo.size_of(ours[OURS])) if others else times


def one_token(name: str) -> Times:
    return _beside_llama_cpp(name, _prompt(1, 8), decodes=True, others=True)


def prompt(name: str) -> Times:
    return _beside_llama_cpp(name, _prompt(1, 256), decodes=False)


def long_context(name: str) -> Times:
    return _beside_llama_cpp(name, _prompt(1, 2000), decodes=True, exact_inputs=False)


def eight_sequences(name: str) -> Times:
    return _beside_llama_cpp(name, _prompt(8, 8), decodes=True)


def experts() -> Times:
    """A mixture of experts, and the dense model of its active size."""
    labels = {OURS: SPARSE, "the dense model of its active size": ACTIVE}
    models, clocks = {label: prepared.quantized(name) for label, name in labels.items()}, {}
    with contextlib.ExitStack() as stack, torch.inference_mode():
        for label, model in models.items():
            runner = stack.enter_context(_native(model, _prompt(1, 8)))
            runner.seconds_for_prompt()
            clocks[label] = functools.partial(runner.seconds_per_token, TOKENS)
        return _medians(dict(clocks), 9)


def perplexities(text: str) -> dict[str, float]:
    windows = demo.windows_of(text, transformers.AutoTokenizer.from_pretrained(HUB_NAME), WINDOWS)
    dense = prepared.unquantized(SMALL, torch.float32)

    def perplexity(model: Any) -> float:
        return evaluate(model, model, windows.split(1)).perplexity

    results = {"unquantized": perplexity(dense)}
    for scheme in "nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8":
        results[f"fewbits {scheme}"] = perplexity(_quantized(dense, scheme))
    for scheme in "nvfp4", "mxfp6":
        model = _quantized(dense, WITH_LM_HEAD | {"lm_head": scheme})
        results[f"fewbits nvfp4, lm_head in {scheme}"] = perplexity(model)
    for scheme in "nvfp4", "mxfp4":
        model = _quantized(dense, scheme, scales="absmax")
        results[f"fewbits {scheme} absmax"] = perplexity(model)
    for name in _layer_names(dense):
        weight = dense.get_submodule(name).weight
        weight.data = torchao_nvfp4(weight.data).dequantize(torch.float32)
    return results | {"torchao nvfp4": perplexity(dense)}
