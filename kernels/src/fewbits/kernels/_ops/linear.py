"""Derivatives of the linear, in both directions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._backends.dispatch import forced_backend, keeping_backend
from . import quantization


class _Linear(torch.autograd.Function):
    """For torch.func and forward mode, where an operator's registered backward gives zeros."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return quantization.linear(*arguments)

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
                grad_x = linear(grad, None, not ctx.transposed, *weight)
        if ctx.needs_input_grad[1]:
            leading = tuple(range(grad.ndim))
            grad_bias = grad[None].sum(leading, dtype=torch.float32).to(ctx.bias_dtype)
        return grad_x, grad_bias, *[None] * 6

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return linear(*tangents[:2], ctx.transposed, ctx.scheme, ctx.cols, *ctx.saved_tensors)


def is_transformed() -> bool:
    if torch.compiler.is_compiling():
        return False
    active = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    # Below autograd, as in a subclass's __torch_dispatch__, the calling op has the derivative.
    autograd = torch._C.DispatchKey.AutogradFunctionality
    return active and not torch._C._dispatch_tls_is_dispatch_key_excluded(autograd)


def linear(*arguments: Any) -> Tensor:
    """The operator, differentiable in whichever way is being used."""
    function: Any = _Linear.apply if is_transformed() else quantization.linear
    out: Tensor = function(*arguments)
    return out


torch.library.register_autograd(
    "fewbits::linear",
    _Linear.backward,
    setup_context=_Linear.setup_context,
    lib=quantization.library,
)
