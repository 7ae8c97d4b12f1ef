"""Benchmarks of quantizing and dequantizing one bf16 weight, and what the matmul's share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import bitsandbytes as bnb
import ggml
import torch
import torch.nn.functional as F
from limits import COPYING
from timing import Times, Work, cold_copies, cycling, time_in_turns
from torch import Tensor
from torchao.prototype.mx_formats.nvfp4_tensor import (
    NVFP4Tensor,
    nvfp4_quantize,
    per_tensor_amax_to_scale,
)

from fewbits.fp_quant import quantize

Shape = tuple[int, int]
SQUARE = 4096, 4096
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


@functools.cache
def random_weight(shape: Shape = SQUARE) -> Tensor:
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 64).bfloat16()


def _compiled(name: str, function: Callable[..., Any], *arguments: Any) -> dict[str, Work]:
    """The compiled candidate, or none where torch cannot compile it for a CPU."""
    work = functools.partial(torch.compile(function, dynamic=False), *arguments)
    try:
        work()
    except torch._dynamo.exc.TorchDynamoException as error:
        print(f"  {name} does not compile: {str(error).splitlines()[0]}")
        return {}
    return {name: work}


def checked(candidates: dict[str, Work], expected: Tensor) -> dict[str, Work]:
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


def torchao_nvfp4(weight: Tensor) -> Any:
    return NVFP4Tensor.to_nvfp4(weight, 16, per_tensor_amax_to_scale(weight.abs().max()))


def _quantizing(schemes: Iterable[str]) -> dict[str, Work]:
    weight = random_weight()
    candidates: dict[str, Work] = {COPYING: weight.clone}
    for scheme in schemes:
        for suffix, scales in ("", "absmax"), (" search", "search"):
            work = functools.partial(quantize, weight, scheme, scales=scales)
            candidates[f"fewbits {scheme}{suffix}"] = work
    return candidates


def _torchao_codes(weight: Tensor) -> Any:
    return nvfp4_quantize(weight, 16, per_tensor_amax_to_scale(weight.abs().max()))


def quantize_blocks() -> Times:
    candidates, wide = _quantizing(["nvfp4", "mxfp4", "mxfp6"]), random_weight().float()
    for scheme in "q4_0", "mxfp4":
        candidates[f"ggml {scheme}"] = functools.partial(ggml.quantize, wide, scheme)
    candidates |= _compiled("torchao nvfp4 compiled", _torchao_codes, random_weight())
    return time_in_turns(candidates, rounds=11)


def _torch_fp8(weight: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    scale = weight.abs().amax(dims, keepdim=True).float() / _FP8_MAX
    return (weight / scale).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn), scale


def quantize_fp8() -> Times:
    dims = {"fp8": (1,), "fp8-tensor": (0, 1)}
    candidates = _quantizing(dims)
    for scheme in dims:
        candidates |= _compiled(
            f"torch {scheme} compiled", _torch_fp8, random_weight(), dims[scheme]
        )
    return time_in_turns(candidates, rounds=11)


def dequantize() -> Times:
    weight = random_weight()
    packed, state = bnb.functional.quantize_4bit(weight, quant_type="nf4")
    candidates: dict[str, Work] = {
        f"fewbits {scheme}": quantize(weight, scheme).dequantize
        for scheme in ("nvfp4", "mxfp4", "mxfp6", "fp8")
    }
    candidates["bitsandbytes nf4"] = lambda: bnb.functional.dequantize_4bit(packed, state)
    candidates[COPYING] = weight.clone
    return time_in_turns(checked(candidates, weight.float()), rounds=15)


def growth() -> Times:
    """Each op at the usual size and at ten times the rows, both too large to stay in the cache."""
    x = torch.randn(1, SQUARE[1]).bfloat16()
    candidates: dict[str, Work] = {}
    for factor in 1, 10:
        weight = random_weight().repeat(factor, 1)
        ours = quantize(weight, "nvfp4")
        weights, copies = (
            cold_copies(weight.clone, weight.nbytes),
            cold_copies(ours.clone, ours.packed_nbytes),
        )
        candidates[f"quantize {factor}x"] = cycling(lambda w: quantize(w, "nvfp4"), weights)
        candidates[f"dequantize {factor}x"] = cycling(lambda w: w.dequantize(), copies)
        candidates[f"linear {factor}x"] = cycling(functools.partial(F.linear, x), copies)
    return time_in_turns(candidates, rounds=7)
