"""Benchmarks of the matmul, with bf16 inputs and with weights that come from memory."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import ggml
import onnx_runtime
import torch
import torch.nn.functional as F
from kernel_benchmarks import Shape, bitsandbytes_layer, checked, random_weight
from limits import READING, reading
from timing import Layer, Times, cold_copies, cycling, time_in_turns
from torch import Tensor

from fewbits.fp_quant import quantize
from fewbits.kernels._backends.cpu import extension

SCHEMES = "nvfp4", "mxfp4", "mxfp6", "fp8"
# Layers of SmolLM2-135M and Llama 3 8B, and then two that no kernel was tuned on: those of
# Qwen2.5-0.5B and gpt-oss.
SHAPES = (576, 1536), (14336, 4096), (4864, 896), (2880, 2880)
SQUARE_ROWS, ROW_COUNTS = (1, 8, 512), (1, 2, 4, 8, 16, 64)


def _over_copies(
    multiply: Callable[[Tensor, Any], Tensor], copies: list[Any], like: Tensor
) -> Layer:
    for each in copies:  # a first call may bind or repack the weight
        multiply(like[:1], each)
    return lambda x: cycling(functools.partial(multiply, x.to(like.dtype)), copies)


def _dense(weight: Tensor) -> Layer:
    return _over_copies(F.linear, cold_copies(weight.clone, weight.nbytes), weight)


def _ours(weight: Tensor, schemes: Iterable[str]) -> dict[str, Layer]:
    layers = {}
    for scheme in schemes:
        for suffix, activations in ("", None), (", int8", "int8"):
            packed = quantize(weight, scheme, activations=activations)
            copies = cold_copies(packed.clone, packed.packed_nbytes)
            layers[f"fewbits {scheme}{suffix}"] = _over_copies(F.linear, copies, weight)
    return layers


def _torch_int4(weight: Tensor) -> Layer:
    codes, scales = onnx_runtime.int4_blocks(weight)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.flatten(1), 1)
    pairs = torch.cat([scales, torch.zeros_like(scales)], -1).transpose(0, 1).contiguous()
    copies = cold_copies(lambda: (packed.clone(), pairs.to(weight.dtype)), packed.nbytes)
    multiply, block = torch.ops.aten._weight_int4pack_mm_for_cpu, codes.shape[-1]
    return _over_copies(lambda x, each: multiply(x, each[0], block, each[1]), copies, weight)


def _bitsandbytes(weight: Tensor) -> Layer:
    layer = bitsandbytes_layer(weight)
    layer(weight[:1])  # repacks the weight where it can, which is slow
    copies = cold_copies(lambda: copy.deepcopy(layer), weight.nbytes / 4)
    return _over_copies(lambda x, each: each(x), copies, weight)


def _fastest_baselines(weight: Tensor) -> dict[str, Layer]:
    return {
        "ggml q4_0 repacked": ggml.linear(weight, "q4_0", repack=True),
        "onnxruntime int4": onnx_runtime.linear(weight),
    }


@functools.cache
def _square_layers() -> dict[str, Layer]:
    weight = random_weight()
    return _ours(weight, SCHEMES) | {
        **_fastest_baselines(weight),
        **(
            {"ggml mxfp4 repacked": ggml.linear(weight, "mxfp4", repack=True)}
            if ggml.has_avx2()
            else {}
        ),
        "ggml nvfp4": ggml.linear(weight, "nvfp4"),
        "ggml q8_0": ggml.linear(weight, "q8_0"),
        "bitsandbytes nf4": _bitsandbytes(weight),
        "torch int4": _torch_int4(weight),
        "torch bf16": _dense(weight),
        "torch fp32": _dense(weight.float()),
    }


def _measure(layers: dict[str, Layer], weight: Tensor, rows: int, rounds: int) -> Times:
    x = torch.randn(rows, weight.shape[1]).bfloat16()
    candidates = {name: layer(x) for name, layer in layers.items()}
    candidates = checked(candidates, x.float() @ weight.float().T)
    for scheme in SCHEMES:
        if rows == 1 and f"fewbits {scheme}" in layers:
            candidates[f"{READING} {scheme}"] = reading(quantize(weight, scheme).packed_nbytes)
    return time_in_turns(candidates, rounds)


def square(rows: int) -> Times:
    rounds = 21 if rows == 1 else 11 if rows <= 16 else 3
    return _measure(_square_layers(), random_weight(), rows, rounds)


def with_avx2() -> dict[int, Times]:
    """Only our kernels are held to AVX2. ggml keeps the processor's every instruction."""
    _square_layers.cache_clear()
    weight = random_weight()
    with extension.using(extension.Isa.AVX2):
        layers = _ours(weight, SCHEMES)
        layers["ggml q4_0 repacked"] = ggml.linear(weight, "q4_0", repack=True)
        return {
            rows: _measure(layers, weight, rows, 9 if rows <= 16 else 3) for rows in SQUARE_ROWS
        }


def by_rows(shape: Shape) -> dict[int, Times]:
    _square_layers.cache_clear()
    weight = random_weight(shape)
    layers = _ours(weight, ["nvfp4"]) | _fastest_baselines(weight)
    wide = quantize(weight.float(), "nvfp4")
    copies = cold_copies(wide.clone, wide.packed_nbytes)
    layers["fewbits nvfp4, fp32 inputs"] = _over_copies(F.linear, copies, weight[:1].float())
    layers["torch bf16"] = _dense(weight)
    return {rows: _measure(layers, weight, rows, 11 if rows == 1 else 5) for rows in ROW_COUNTS}
