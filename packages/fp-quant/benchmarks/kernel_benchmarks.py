"""Benchmarks of single ops on one bf16 weight, which is 4096 x 4096 unless a shape is given."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import bitsandbytes as bnb
import ggml
import torch
import torch.nn.functional as F
from limits import limit
from timing import Times, Work, cold_copies, cycling, time_in_turns
from torch import Tensor
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.float8.float8_training_tensor import LinearMMConfig
from torchao.prototype.mx_formats.mx_tensor import MXTensor, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import (
    NVFP4Tensor,
    nvfp4_quantize,
    per_tensor_amax_to_scale,
)

from fewbits.fp_quant import quantize

SIZE = 4096
FOUR_BITS = ("nvfp4", "mxfp4")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The down projection of SmolLM2-135M, and the up projection of Llama 3 8B.
SHAPES, ROW_COUNTS = ((576, 1536), (14336, 4096)), (1, 2, 4, 8, 16, 32, 64)
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


@functools.cache
def _weight(shape: tuple[int, int] = (SIZE, SIZE)) -> Tensor:
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 64).bfloat16()


def _matmul_limit(x: Tensor, weight: Tensor) -> Times:
    return limit(quantize(weight, "nvfp4").packed_nbytes, 2 * len(x) * weight.numel())


def _conversion_limit(scheme: str) -> Times:
    return limit(_weight().nbytes + quantize(_weight(), scheme).packed_nbytes)


def _compiled(name: str, function: Callable[..., Any], *arguments: Any) -> dict[str, Work]:
    """The compiled candidate, or none where torch cannot compile it for a CPU."""
    work = functools.partial(torch.compile(function, dynamic=False), *arguments)
    try:
        work()
    except torch._dynamo.exc.TorchDynamoException as error:
        print(f"  {name} does not compile: {str(error).splitlines()[0]}")
        return {}
    return {name: work}


def _checked(candidates: dict[str, Work], expected: Tensor) -> dict[str, Work]:
    """A candidate that is called wrongly could be fast because it does less work."""
    for name, work in candidates.items():
        error = float((work().float() - expected).norm() / expected.norm())
        if not error < 0.25:
            raise RuntimeError(f"{name} is off by {error:.0%}, more than 4 bits explain.")
    return candidates


def bitsandbytes_layer(weight: Tensor) -> torch.nn.Module:
    layer = bnb.nn.Linear4bit(*weight.shape[::-1], False, weight.dtype, False, "nf4", device="meta")
    layer.weight = bnb.nn.Params4bit(weight, False, compress_statistics=False, quant_type="nf4")
    return layer.to("cpu").eval()


def _torch_int4(x: Tensor, weight: Tensor, group: int = 32) -> Work:
    blocks = weight.float().view(SIZE, -1, group)
    scales = blocks.abs().amax(-1, keepdim=True) / 7
    codes = (blocks / scales).round().int().view(SIZE, SIZE) + 8
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    pairs = (
        torch.cat([scales, torch.zeros_like(scales)], -1).transpose(0, 1).contiguous().to(x.dtype)
    )
    copies = cold_copies(lambda: (packed.clone(), pairs.clone()), packed.nbytes)
    return cycling(
        lambda w: torch.ops.aten._weight_int4pack_mm_for_cpu(x, w[0], group, w[1]), copies
    )


def torchao_nvfp4(weight: Tensor) -> Any:
    return NVFP4Tensor.to_nvfp4(weight, 16, per_tensor_amax_to_scale(weight.abs().max()))


def linear(rows: int) -> Times:
    weight, x = _weight(), torch.randn(rows, SIZE).bfloat16()

    def cold_linear(x: Tensor, weight: Tensor, nbytes: int) -> Work:
        return cycling(functools.partial(F.linear, x), cold_copies(weight.clone, nbytes))

    candidates = {
        "torch bf16": cold_linear(x, weight, weight.nbytes),
        "torch fp32": cold_linear(x.float(), weight.float(), 2 * weight.nbytes),
        "torch int4": _torch_int4(x, weight),
    }
    for scheme in FOUR_BITS + (("mxfp6", "mxfp8", "fp8") if rows == 1 else ()):
        ours = quantize(weight, scheme)
        candidates[f"fewbits {scheme}"] = cold_linear(x, ours, ours.packed_nbytes)
    for scheme in FOUR_BITS:
        candidates[f"ggml {scheme}"] = ggml.linear(x, weight, scheme)
    if ggml.can_repack():
        candidates["ggml mxfp4 repacked"] = ggml.linear(x, weight, "mxfp4", repack=True)
    layer = bitsandbytes_layer(weight)
    layers = cold_copies(lambda: copy.deepcopy(layer), weight.nbytes / 4)
    for each in layers:  # its first call may repack the weight
        each(x[:1])
    candidates["bitsandbytes nf4"] = cycling(lambda layer: layer(x), layers)
    theirs = torchao_nvfp4(weight)
    candidates["torchao nvfp4"] = lambda: F.linear(x, theirs)
    candidates |= _compiled("torchao nvfp4 compiled", lambda x: F.linear(x, theirs), x)
    times = time_in_turns(
        _checked(candidates, x.float() @ weight.float().T), rounds=9 if rows > 8 else 41
    )
    return times | _matmul_limit(x, weight)


def linear_by_rows(shape: tuple[int, int]) -> dict[int, Times]:
    """nvfp4 with inputs of each dtype. The dense baseline is the fastest of the three dtypes."""
    weight, results = _weight(shape), {}
    ours = quantize(weight, "nvfp4")
    copies = {}
    for name, dtype in DTYPES.items():
        dense = weight.to(dtype)
        copies[f"torch {name}"] = dtype, cold_copies(dense.clone, dense.nbytes)
        copies[f"fewbits {name}"] = dtype, cold_copies(ours.to(dtype).clone, ours.packed_nbytes)
    for rows in ROW_COUNTS:
        x, candidates = torch.randn(rows, shape[1]).bfloat16(), {}
        for name, (dtype, weights) in copies.items():
            for each in weights:  # a quantized weight's first call prepares the later ones
                F.linear(x[:1].to(dtype), each)
            candidates[name] = cycling(functools.partial(F.linear, x.to(dtype)), weights)
        candidates["ggml nvfp4"] = ggml.linear(x, weight, "nvfp4")
        if ggml.can_repack():
            candidates["ggml mxfp4 repacked"] = ggml.linear(x, weight, "mxfp4", repack=True)
        times = time_in_turns(_checked(candidates, x.float() @ weight.float().T), rounds=9)
        times["dense"] = min(times.pop(f"torch {name}") for name in DTYPES)
        results[rows] = times | _matmul_limit(x, weight)
    return results


def quantize_four_bits() -> Times:
    weight, wide = _weight(), _weight().float()
    torchao: dict[str, Callable[[Tensor], Any]] = {
        "nvfp4": lambda w: nvfp4_quantize(w, 16, per_tensor_amax_to_scale(w.abs().max())),
        # As bytes, because Inductor has no E8M0 type on a CPU.
        "mxfp4": lambda w: [t.view(torch.uint8) for t in to_mx(w, torch.float4_e2m1fn_x2, 32)],
    }
    candidates: dict[str, Work] = {}
    for scheme in FOUR_BITS:
        candidates[f"fewbits {scheme}"] = functools.partial(quantize, weight, scheme)
        candidates[f"fewbits {scheme} search"] = functools.partial(
            quantize, weight, scheme, scales="search"
        )
        candidates[f"ggml {scheme}"] = functools.partial(ggml.quantize, wide, scheme)
        candidates[f"torchao {scheme}"] = functools.partial(torchao[scheme], weight)
        candidates |= _compiled(f"torchao {scheme} compiled", torchao[scheme], weight)
    candidates["bitsandbytes nf4"] = lambda: bnb.functional.quantize_4bit(weight, quant_type="nf4")
    return time_in_turns(candidates, rounds=15) | _conversion_limit("nvfp4")


def _torch_fp8(weight: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    scale = weight.abs().amax(dims, keepdim=True).float() / _FP8_MAX
    return (weight / scale).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn), scale


def quantize_fp8() -> Times:
    weight = _weight()
    candidates: dict[str, Work] = {
        "torchao fp8-tensor": lambda: hp_tensor_to_float8_dynamic(
            weight, torch.float8_e4m3fn, LinearMMConfig()
        )
    }
    for scheme, dims in ("fp8", (1,)), ("fp8-tensor", (0, 1)):
        candidates[f"fewbits {scheme}"] = functools.partial(quantize, weight, scheme)
        candidates[f"fewbits {scheme} search"] = functools.partial(
            quantize, weight, scheme, scales="search"
        )
        candidates |= _compiled(f"torch {scheme} compiled", _torch_fp8, weight, dims)
    return time_in_turns(candidates, rounds=21) | _conversion_limit("fp8")


def dequantize() -> Times:
    weight, out = _weight(), torch.empty_like(_weight())
    packed, state = bnb.functional.quantize_4bit(weight, quant_type="nf4")
    theirs = torchao_nvfp4(weight)
    candidates: dict[str, Work] = {
        **{f"fewbits {scheme}": quantize(weight, scheme).dequantize for scheme in FOUR_BITS},
        "bitsandbytes nf4": lambda: bnb.functional.dequantize_4bit(packed, state),
        "torchao nvfp4": theirs.dequantize,
        "torchao mxfp4": functools.partial(
            MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32).dequantize, torch.bfloat16
        ),
        **_compiled("torchao nvfp4 compiled", lambda: theirs.dequantize()),
        "torch copy_": lambda: out.copy_(weight),
    }
    return time_in_turns(_checked(candidates, weight.float()), rounds=21) | _conversion_limit(
        "nvfp4"
    )


def growth() -> Times:
    """Each op at the usual size and at ten times the rows, both too large to stay in the cache."""
    x = torch.randn(1, SIZE).bfloat16()
    candidates: dict[str, Work] = {}
    for factor in 1, 10:
        weight = _weight().repeat(factor, 1)
        ours = quantize(weight, "nvfp4")
        weights, copies = (
            cold_copies(weight.clone, weight.nbytes),
            cold_copies(ours.clone, ours.packed_nbytes),
        )
        candidates[f"quantize {factor}x"] = cycling(lambda w: quantize(w, "nvfp4"), weights)
        candidates[f"dequantize {factor}x"] = cycling(lambda w: w.dequantize(), copies)
        candidates[f"linear {factor}x"] = cycling(functools.partial(F.linear, x), copies)
    return time_in_turns(candidates, rounds=11)
