"""The fused linear layer on a packed weight, and its derivatives."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .._activations import Activations, InputRounding, input_rounding
from .._backends.dispatch import Backend, backend_for, keeping_backend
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
    x: Tensor,
    weight: PackedMatrix,
    bias: Tensor | None = None,
    *,
    transposed: bool = False,
    activations: Activations | None = None,
    input_scale: Tensor | None = None,
) -> Tensor:
    """``x @ weight.T + bias``, or ``x @ weight + bias`` if ``transposed``, in ``x``'s dtype.

    The weight is never dequantized whole. ``x`` is exact unless ``activations`` names a format;
    then it stands for ``round_activations(x, activations, input_scale=input_scale)``. Accumulation
    is in fp32, and the result is rounded once. Gradients flow to ``bias``, and to ``x`` as if it
    were exact. The backward pass saves only the packed tensors.
    """
    arguments = *to_arguments(weight), activations, input_scale
    return _differentiable_linear(x, bias, transposed, *arguments)


def check_operands(
    operation: str,
    x: Tensor,
    bias: Tensor | None,
    transposed: bool,
    packed: PackedMatrix,
    num_experts: int | None = None,
) -> int:
    """Returns the number of output features."""
    require_kernel_dtype(operation, "the input", x.dtype)
    rows, stack = (packed.rows // num_experts, (num_experts,)) if num_experts else (packed.rows, ())
    inner, outer = (rows, packed.cols) if transposed else (packed.cols, rows)
    shape, device = x.shape, packed.codes.device
    if not shape or shape[-1] != inner or x.device != device:
        raise ValueError(
            f"{operation}: the weight takes {inner} features on {device}, but the input has shape "
            f"{tuple(shape)} on {x.device}."
        )
    if bias is not None:
        require_kernel_dtype(operation, "the bias", bias.dtype)
        if bias.shape != (*stack, outer) or bias.device != device:
            raise ValueError(
                f"{operation}: the bias must have shape {(*stack, outer)} on {device}, not "
                f"{tuple(bias.shape)} on {bias.device}."
            )
    return outer


def multiply(
    backend: Backend,
    transposed: bool,
    x: Tensor,
    packed: PackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    rounding: InputRounding | None = None,
) -> None:
    """Fills a non-empty output from validated operands."""
    if not x.numel():
        out.zero_() if bias is None else out.copy_(bias)
    elif transposed:
        x = x.reshape(-1, packed.rows)
        if rounding is not None:
            exact, x = x.contiguous(), x.new_empty(x.shape, dtype=torch.float32)
            backend.round_input(exact, rounding, x)
        products = (transposed_matmul(backend, x[:, rows], run) for rows, run in packed._runs())
        result = functools.reduce(Tensor.add_, products)
        out.copy_((result if bias is None else result.add_(bias)).view(out.shape))
    elif packed.global_scale is not None and packed.global_scale.ndim:
        for rows, run in packed._runs():
            part = out.new_empty(*out.shape[:-1], run.rows)
            multiply(backend, False, x, run, None if bias is None else bias[rows], part, rounding)
            out[..., rows] = part
    else:
        operands = x.contiguous(), packed, None if bias is None else bias.contiguous(), out
        backend.rounded_linear(*operands, rounding) if rounding else backend.linear(*operands)


def _linear(
    x: Tensor,
    bias: Tensor | None,
    transposed: bool,
    scheme: str,
    cols: int,
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    activations: str | None = None,
    input_scale: Tensor | None = None,
    *,
    fill: bool = True,
) -> Tensor:
    packed = from_arguments(scheme, cols, codes, scales, global_scale)
    out = x.new_empty(*x.shape[:-1], check_operands("linear", x, bias, transposed, packed))
    rounding = input_rounding("linear", activations, input_scale, x.device)
    if fill and out.numel():
        multiply(backend_for(x), transposed, x, packed, bias, out, rounding)
    return out


# Exported programs hold calls without the last two arguments.
_linear_op = define(
    f"linear(Tensor x, Tensor? bias, bool transposed, {PACKED_SCHEMA}, str? activations=None, "
    "Tensor? input_scale=None) -> Tensor",
    functools.partial(_linear, fill=False),
    _linear,
)


class _Linear(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _linear_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, bias, ctx.transposed, ctx.scheme, ctx.cols, *tensors = inputs[:8]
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
                grad_x = _differentiable_linear(grad, None, not ctx.transposed, *weight, None, None)
        if ctx.needs_input_grad[1]:
            leading = tuple(range(grad.ndim))
            grad_bias = grad[None].sum(leading, dtype=torch.float32).to(ctx.bias_dtype)
        return grad_x, grad_bias, *[None] * 8

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _differentiable_linear(
            *tangents[:2], ctx.transposed, ctx.scheme, ctx.cols, *ctx.saved_tensors, None, None
        )


_differentiable_linear = differentiable(_linear_op, _Linear)
