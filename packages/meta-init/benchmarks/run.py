"""Measures meta-init against its targets. Each memory figure comes from a process of its own."""

import argparse
import ctypes
import gc
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from torch import nn

from fewbits.meta_init import init_meta_context, materialize_module

MB = 1e6


def llama(width, inner, depth, heads, vocabulary):
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=8,
        vocab_size=vocabulary,
    )
    return transformers.LlamaForCausalLM(config)


def llama_70b():
    return llama(8192, 28672, 80, 64, 128256)


def llama_160m():
    return llama(1024, 2816, 12, 16, 4096)


def truncated(deviations):
    layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
    for layer in layers:
        nn.init.trunc_normal_(layer.weight, std=0.02, a=-0.02 * deviations, b=0.02 * deviations)
    return layers


WHOLE_MODELS = {
    "Llama, 160M": llama_160m,
    "BERT-base": lambda: transformers.BertModel(transformers.BertConfig()),
    "ResNet-50": lambda: transformers.ResNetModel(transformers.ResNetConfig()),
    "nn.Transformer": lambda: nn.Transformer(batch_first=True),
    "24 x Linear(2048)": lambda: nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(24))),
    "200 x Linear(512)": lambda: nn.Sequential(*(nn.Linear(512, 512) for _ in range(200))),
    "1000 x Linear(64)": lambda: nn.Sequential(*(nn.Linear(64, 64) for _ in range(1000))),
    "trunc_normal_ at 100 deviations": lambda: truncated(100),
    "trunc_normal_ at 2 deviations": lambda: truncated(2),
}


def deferred(build):
    with init_meta_context():
        return build()


def return_freed_memory():
    """Otherwise whoever runs after a model was freed would be spared its page faults."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def timed(function, *args, **kwargs):
    return_freed_memory()
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def with_peak(function, *args, **kwargs):
    """Seconds, the growth of peak resident memory, and the result. Linux only."""
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    seconds, result = timed(function, *args, **kwargs)
    return seconds, _status("VmHWM") - before, result


def verdict(value, target):
    return f"(target {target:g}: {'met' if value <= target else 'MISSED'})"


def recording():
    transformers.LlamaForCausalLM  # noqa: B018 (imports it before the clock starts)
    seconds, peak, model = with_peak(deferred, llama_70b)
    print(
        f"Recording a Llama of {model.num_parameters() / 1e9:.1f}B parameters, first in a process"
    )
    print(f"  {seconds:.2f} s {verdict(seconds, 1)}, {peak / MB:.0f} MB {verdict(peak / MB, 50)}")
    with torch.device("meta"):
        print(f"  on the plain meta device, afterwards: {timed(llama_70b)[0]:.2f} s")
    first, last = (
        timed(materialize_module, deferred(llama_70b).model.layers[i])[0] for i in (0, -1)
    )
    print(f"  first layer {first:.2f} s, last {last:.2f} s: {last / first:.2f}x", end=" ")
    print(verdict(last / first, 3))


def whole_models():
    print("Whole models, best of 3: eager, recording, materializing; materializing over eager")
    for name, build in WHOLE_MODELS.items():
        runs = []
        for _ in range(3):
            eager = timed(build)[0]
            record, model = timed(deferred, build)
            runs.append((eager, record, timed(materialize_module, model)[0]))
            del model
        eager, record, make = map(min, zip(*runs, strict=True))
        times = f"{eager:6.3f} {record:6.3f} {make:6.3f} s"
        print(f"  {name:32} {times} {make / eager:5.2f}x {verdict(make / eager, 1.5)}")


def _to_bf16(name, tensor):
    return tensor.bfloat16()


def _quarter(name, tensor):
    return tensor.chunk(4)[0]


def transform_memory(transform, checkpoint=None):
    materialize_module(deferred(lambda: llama(64, 64, 1, 8, 64)), transform=transform)
    model = deferred(llama_160m)
    largest = max(parameter.nbytes for parameter in model.parameters())
    _, peak, _ = with_peak(materialize_module, model, transform=transform, checkpoint=checkpoint)
    result = sum(parameter.nbytes for parameter in model.parameters())
    extra = (peak - result) / largest
    source = "a checkpoint" if checkpoint else "initialisation"
    print(f"Peak with {transform.__name__[1:]}, from {source}: {peak / MB:.0f} MB, or the result's")
    print(f"  {result / MB:.0f} MB and {extra:.2f}x the largest tensor {verdict(extra, 2)}")


def memory():
    with tempfile.TemporaryDirectory() as folder:
        llama_160m().save_pretrained(folder, max_shard_size="200MB")
        for arguments in (_to_bf16,), (_quarter,), (_to_bf16, folder):
            in_new_process(transform_memory, *arguments)


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *args).result()


def main():
    parts = {
        "recording": lambda: in_new_process(recording),
        "whole": whole_models,
        "memory": memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    load = os.getloadavg()[0]
    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, load {load:.1f}")
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
