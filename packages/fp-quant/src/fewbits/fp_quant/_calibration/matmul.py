"""Calibration's large fp32 matmuls, through the faster of the two libraries inside torch.

torch gives them to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it, and is
twice as fast there at the same precision.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .._internals import onednn_linear
from .watcher import is_plain

aten = torch.ops.aten

# oneDNN compiles a kernel for each new shape, which takes longer than smaller products do.
_FEWEST_TERMS = 1 << 25


@functools.cache
def _is_amd_with_avx512() -> bool:
    found = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return bool(found.get("avx512_f") and found.get("sse4a"))  # only AMD has SSE4a


def _suits_onednn(left: Tensor, right: Tensor, *others: Tensor) -> bool:
    onednn = torch.backends.mkldnn
    return (
        all(is_plain(t) and t.is_cpu and t.dtype == torch.float32 for t in (left, right, *others))
        and left.ndim == right.ndim == 2
        and left.shape[1] == len(right)
        and left.numel() * right.shape[1] >= _FEWEST_TERMS
        and _is_amd_with_avx512()
        and bool(onednn.is_available() and onednn.enabled)
    )


def _onednn_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    # With gaps between its rows, oneDNN would take a loop that is a hundred times slower.
    dense = right if right.T.is_contiguous() else right.contiguous()
    return onednn_linear(left, dense.T, None if bias is None else bias.contiguous())


def product(left: Tensor, right: Tensor) -> Tensor:
    return _onednn_product(left, right) if _suits_onednn(left, right) else left @ right


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if _suits_onednn(left, right):
        total.add_(_onednn_product(left, right))
    else:
        total.addmm_(left, right)


def run_op(func: Any, args: Any, kwargs: Any) -> Any:
    """``func(*args, **kwargs)``, for any op that a dispatch mode is given."""
    if func in (aten.mm.default, aten.addmm.default) and not kwargs:
        *biases, left, right = args
        if _suits_onednn(left, right, *biases) and all(b.shape == right.shape[1:] for b in biases):
            return _onednn_product(left, right, *biases)
    return func(*args, **kwargs)
