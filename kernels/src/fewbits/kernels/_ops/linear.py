"""The fused linear layer on a packed weight, and its derivatives."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._backends.dispatch import backend_for, keeping_backend
from .._backends.forced import forced_backend
from .._packed import PackedMatrix
from .registry import (
    PACKED_SCHEMA,
    define,
    differentiable,
    from_arguments,
    require_kernel_dtype,
    to_arguments,
)
from .transposed import transposed_matmul


def packed_linear(
    x: Tensor, weight: PackedMatrix, bias: Tensor | None = None, *, transposed: bool = False
) -> Tensor:
    """``x @ weight.T + bias``, or ``x @ weight + bias`` if ``transposed``, in ``x``'s dtype.

    The weight is never dequantized whole and ``x`` is never quantized. Accumulation is in fp32, and
    the result is rounded once. Gradients flow to ``x`` and ``bias``, and the backward pass saves
    only the packed tensors.
    """
    return _differentiable_linear(x, bias, transposed, *to_arguments(weight))


def _allocate_linear(
    x: Tensor, bias: Tensor | None, transposed: bool, packed: PackedMatrix
) -> Tensor:
    require_kernel_dtype("linear", "the input", x.dtype)
    inner, outer = (packed.rows, packed.cols) if transposed else (packed.cols, packed.rows)
    shape, device = x.shape, packed.codes.device
    if not shape or shape[-1] != inner or x.device != device:
        raise ValueError(
            f"linear: the weight takes {inner} features on {device}, but the input has shape "
            f"{tuple(shape)} on {x.device}."
        )
    if bias is not None:
        require_kernel_dtype("linear", "the bias", bias.dtype)
        if bias.shape != (outer,) or bias.device != device:
            raise ValueError(
                f"linear: the bias must have shape ({outer},) on {device}, not "
                f"{tuple(bias.shape)} on {bias.device}."
            )
    return x.new_empty(*shape[:-1], outer)


def _linear(x: Tensor, bias: Tensor | None, transposed: bool, packed: PackedMatrix) -> Tensor:
    out = _allocate_linear(x, bias, transposed, packed)
    if not (x.numel() and out.numel()):
        return out.zero_() if bias is None else out.copy_(bias)
    if not transposed:
        bias = None if bias is None else bias.contiguous()
        backend_for(x).linear(x.contiguous(), packed, bias, out)
        return out
    result = transposed_matmul(backend_for(x), x.reshape(-1, packed.rows), packed)
    return out.copy_((result if bias is None else result.add_(bias)).view(out.shape))


_linear_op = define(
    f"linear(Tensor x, Tensor? bias, bool transposed, {PACKED_SCHEMA}) -> Tensor",
    lambda x, bias, transposed, *packed: _allocate_linear(
        x, bias, transposed, from_arguments(*packed)
    ),
    lambda x, bias, transposed, *packed: _linear(x, bias, transposed, from_arguments(*packed)),
)


class _Linear(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _linear_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, bias, ctx.transposed, ctx.scheme, ctx.cols, *tensors = inputs
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.backend = forced_backend.get()
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            weight = ctx.scheme, ctx.cols, *ctx.saved_tensors
            with keeping_backend(ctx.backend):
                grad_x = _differentiable_linear(grad, None, not ctx.transposed, *weight)
        if ctx.needs_input_grad[1]:
            leading = tuple(range(grad.ndim))
            grad_bias = grad[None].sum(leading, dtype=torch.float32).to(ctx.bias_dtype)
        return grad_x, grad_bias, *[None] * 6

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _differentiable_linear(
            *tangents[:2], ctx.transposed, ctx.scheme, ctx.cols, *ctx.saved_tensors
        )


_differentiable_linear = differentiable(_linear_op, _Linear)
