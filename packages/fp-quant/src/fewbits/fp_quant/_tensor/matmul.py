"""Matmuls with a quantized weight on the right, which round the input if the weight says so.

Only an input that meets the weight's blocks is rounded. The product with the other side is the
input's gradient, and stays exact.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fewbits.kernels import grouped_linear, packed_linear, round_activations

from .._internals import is_any_autocast_enabled
from .read_only import ReadOnlyTensor
from .training import with_gradients

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MATMULS = torch.matmul, Tensor.matmul, Tensor.__matmul__


def _is_packed(weight: Any) -> bool:
    return hasattr(type(weight), "_rounding")  # QuantizedTensor imports this module


def _can_fuse(x: Tensor, weight: Any, bias: Tensor | None, ndim: int) -> bool:
    if not _is_packed(weight) or weight.ndim != ndim or x.dtype not in KERNEL_DTYPES:
        return False
    return not (isinstance(x, ReadOnlyTensor) or isinstance(bias, ReadOnlyTensor))


def _options(weight: Any, inner_is_last: bool) -> dict[str, Any]:
    return {"transposed": True} if weight._transposed == inner_is_last else weight._rounding


def fused_matmul(
    x: Tensor, weight: Any, bias: Tensor | None, *, inner_is_last: bool
) -> Tensor | None:
    """``x @ weight.T + bias`` if ``inner_is_last``, else ``x @ weight + bias``; None if unfused."""
    if not _can_fuse(x, weight, bias, 2):
        return None
    if bias is not None and bias.shape != (weight.shape[0 if inner_is_last else 1],):
        return None
    return packed_linear(x, weight.packed, bias, **_options(weight, inner_is_last))


def grouped_matmul(
    x: Tensor, stack: Any, experts: Tensor, bias: Tensor | None = None, *, inner_is_last: bool
) -> Tensor | None:
    """``fused_matmul`` of each row with its expert, as ``grouped_linear`` pairs them."""
    if not (_can_fuse(x, stack, bias, 3) and (count := stack.shape[0])):
        return None
    if stack.requires_grad and torch.is_grad_enabled():
        product = functools.partial(grouped_matmul, experts=experts, bias=bias, inner_is_last=True)
        return with_gradients(product, x, stack if inner_is_last else stack.mT, experts)
    options = _options(stack, inner_is_last)
    return grouped_linear(x, stack.packed, experts, bias, num_experts=count, **options)


def rounded_input(x: Tensor, weight: Any, *, inner_is_last: bool) -> Tensor:
    """The input for a matmul that is not fused, in its own dtype."""
    options = _options(weight, inner_is_last) if _is_packed(weight) else {}
    if options.get("activations") is None:
        return x
    narrow = x if x.dtype in KERNEL_DTYPES else x.float()
    return round_activations(narrow, **options).to(x.dtype)


def autocast_input(x: Tensor) -> Tensor:
    """The input as autocast would hand it to a linear layer."""
    if not is_any_autocast_enabled() or x.dtype not in KERNEL_DTYPES or x.is_meta:
        return x
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def keeping_fused(func: Any, args: Any) -> tuple[Any, Any]:
    """The same call in a form for which torch does not expand, and so dequantize, the weight."""
    if func is F.multi_head_attention_forward:
        dense = {id(x): x.contiguous() for x in args[:3]}  # it compares them by identity
        return func, (*(dense[id(x)] for x in args[:3]), *args[3:])
    if func in _MATMULS and len(args) == 2 and _is_packed(args[1]) and args[0].ndim > 2:
        x, weight = args
        if weight.ndim == 2:
            return func, (x.contiguous(), weight)
        if x.ndim == weight.ndim == 3 and x.shape[0] == weight.shape[0]:
            return torch.bmm, args
    return func, args


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.requires_grad and torch.is_grad_enabled():
        product = functools.partial(fused_matmul, bias=bias, inner_is_last=True)
        out = with_gradients(product, autocast_input(input), weight)
    else:
        out = fused_matmul(autocast_input(input), weight, bias, inner_is_last=True)
    return F.linear(input.contiguous(), weight, bias) if out is None else out
