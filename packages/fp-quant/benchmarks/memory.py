"""How far each operation raises a fresh process's peak memory, in megabytes. Linux only."""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import prepared
import torch
import torch.nn.functional as F
from torch import nn
from transformers import Cache

from fewbits.fp_quant import load, quantize, quantize_model, save
from fewbits.fp_quant._cli.measures import size_of, timed_generate
from fewbits.fp_quant.hf import fast_decoding

SIZE, LAYERS = 4096, 8


def _status(field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else float("nan")


def _rise(work: Callable[[], object]) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before


def _model(device: str) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(SIZE, SIZE, False, device, torch.bfloat16) for _ in range(LAYERS))
    )


def _kernels() -> dict[str, float]:
    F.linear(torch.ones(2, 512), quantize(torch.ones(512, 512), "nvfp4"))  # starts the threads
    weight, kept = torch.randn(SIZE, SIZE, dtype=torch.bfloat16), []
    return {
        "quantize: peak": _rise(lambda: kept.append(quantize(weight, "nvfp4", scales="search"))),
        "quantize: result": kept[0].packed_nbytes / 1e6,
        "quantize: an fp32 copy would be": 2 * weight.nbytes / 1e6,
        "linear, 8 rows: peak": _rise(lambda: F.linear(weight[:8], kept[0])),
    }


def _loading(path: Path) -> dict[str, float]:
    model = _model("meta")
    return {"load: peak": _rise(lambda: load(model, path)), "load: file": path.stat().st_size / 1e6}


def _decoding(name: str) -> dict[str, float]:
    """From before the model is loaded to the end of a long answer."""

    def answer(name: str, length: int) -> Any:
        model = prepared.quantized(name)
        with torch.inference_mode(), fast_decoding(model, exact=False):
            return model, timed_generate(model, torch.arange(length)[None], 32)[0]

    answer(prepared.SMALL, 8)  # imports the code
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    kept = []
    peak = _rise(lambda: kept.extend(answer(name, 256)))
    model, output = kept
    cache = next(value for value in output.values() if isinstance(value, Cache))
    cached = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    return {f"{name}: peak": peak, f"{name}: weights and cache": (size_of(model) + cached) / 1e6}


def while_decoding() -> dict[str, float]:
    results: dict[str, float] = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in prepared.SMALL, prepared.LARGE:
            prepared.folder(name)
            results |= pool.apply(_decoding, [name])
    return results


def measure() -> dict[str, float]:
    model = _model("cpu")
    quantize_model(model, "nvfp4", progress=False)
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as pool:
        save(model, Path(folder, "model"))
        return pool.apply(_kernels) | pool.apply(_loading, [Path(folder, "model")])
