"""Matmuls by weights in DeepSpeed's forms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fewbits.kernels import PackedMatrix, Scheme, dequantize_blocks, packed_linear

from .layout import SCALE_BYTES, Layout, group_scheme
from .quantizer import FP_Quantize

# With shorter blocks, the fused matmul's scales would outweigh the expanded weight.
_SHORTEST_FUSED_BLOCK = 8


def is_fused(layout: Layout) -> bool:
    return layout.block % _SHORTEST_FUSED_BLOCK == 0


class _FrozenMatmul(torch.autograd.Function):
    """Keeps only the parameter's own memory for the backward pass, on whichever device that is.

    Without a layout, the data is a plain weight.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        data: Tensor,
        scales: Tensor | None,
        layout: Layout | None,
        transposed: bool,
    ) -> Tensor:
        ctx.save_for_backward(data)
        ctx.layout, ctx.transposed = layout, transposed
        data = data.to(x.device)
        if layout is None:
            weight = data.to(x.dtype)
            return torch.nn.functional.linear(x, weight.T if transposed else weight, bias)
        if is_fused(layout):
            return packed_linear(x, layout.as_matrix(data, scales), bias, transposed=transposed)
        weight = layout.unpack(data, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            out = x.float() @ (weight if transposed else weight.T)
        return (out if bias is None else out + bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            (data,) = ctx.saved_tensors
            grad_x = frozen_matmul(grad, None, data, None, ctx.layout, not ctx.transposed)
        if ctx.needs_input_grad[1]:
            grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32)
        return grad_x, grad_bias, None, None, None, None


frozen_matmul: Callable[..., Tensor] = _FrozenMatmul.apply


def matmul_fp8(
    inp: Tensor,
    weight: Tensor,
    scale: Tensor,
    quantization_group_size: int,
    quantizer: FP_Quantize | None = None,
) -> Tensor:
    """``inp @ weight``, for the codes that ``quantize(..., return_meta_tensor=True)`` returns.

    ``scale`` is the multipliers or their bytes. The codes are E4M3, unless the ``quantizer`` made
    E5M2. As in DeepSpeed, the weights are rounded to the input's dtype before they are multiplied.
    """
    mantissa_bits = None
    if quantizer is not None:
        used = quantizer._layout or quantizer._plan(weight)
        if (used.scheme.element.bits, used.group_size) != (8, quantization_group_size):
            raise ValueError(
                f"matmul_fp8: the quantizer must have 8 bits in groups of {quantization_group_size}"
                f", not {used.scheme.element.bits} in groups of {used.group_size}."
            )
        mantissa_bits = used.scheme.element.mantissa_bits
    if weight.dtype != torch.uint8 or weight.ndim != 2 or inp.shape[-1:] != weight.shape[:1]:
        raise ValueError(
            f"matmul_fp8: an input of shape {tuple(inp.shape)} needs a uint8 matrix with a row for "
            f"each of its columns, not {weight.dtype} of shape {tuple(weight.shape)}."
        )
    scheme = group_scheme(8, mantissa_bits, quantization_group_size)
    layout = Layout(scheme, tuple(weight.shape), inp.dtype)
    if (
        scale.dtype not in (torch.uint8, torch.float32)
        or scale.nbytes != layout.groups * SCALE_BYTES
    ):
        raise ValueError(
            f"matmul_fp8: scale must hold {layout.groups} float32 multipliers or their bytes, not "
            f"{scale.numel()} values of {scale.dtype}."
        )
    scales = layout.spread(scale.contiguous().view(torch.float32))
    packed = PackedMatrix(Scheme(scheme.element, layout.block), weight.shape[1], weight, scales)
    return inp @ dequantize_blocks(packed, dtype=inp.dtype)
