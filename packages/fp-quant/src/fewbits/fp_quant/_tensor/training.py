"""Gradients through rounded weights. They pass straight through the rounding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fewbits.kernels import round_activations


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, rounded: Callable[[Tensor], Tensor]) -> Tensor:
        return rounded(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def straight_through(weight: Tensor, rounded: Callable[[Tensor], Tensor]) -> Tensor:
    """``rounded(weight)``, whose gradient becomes the weight's."""
    result: Tensor = _StraightThrough.apply(weight, rounded)  # type: ignore[no-untyped-call]
    return result


def _gradients(grad: Tensor, x: Tensor, weight: Any) -> tuple[Tensor, Tensor]:
    """For ``x @ weight.T`` with matrices, in the gradient's dtype. Those of x and the weight."""
    if weight.activations is not None and not weight._transposed:
        x = round_activations(x, **weight._rounding)
    return grad @ weight.to(grad.dtype).dequantize(), grad.T @ x.to(grad.dtype)


class _MatmulGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor, weight: Tensor, experts: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, experts)
        ctx.mark_dirty(out)  # not a view, so that the model may change it in place
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, experts = ctx.saved_tensors
        rows, grads = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        if experts is None:
            for_x, for_weight = _gradients(grads, rows, weight)
            return grad, for_x.view(x.shape), for_weight, None
        for_x, for_weight = rows.new_zeros(rows.shape), grads.new_zeros(weight.shape)
        for expert in experts[experts < len(weight)].unique().tolist():
            outputs = (experts.flatten() == expert).nonzero()[:, 0]
            inputs = outputs // (len(grads) // len(rows))
            share, for_weight[expert] = _gradients(grads[outputs], rows[inputs], weight[expert])
            for_x.index_add_(0, inputs, share)
        return grad, for_x.view(x.shape), for_weight, None


def with_gradients(
    product: Callable[[Tensor, Tensor], Tensor | None],
    x: Tensor,
    weight: Tensor,
    experts: Tensor | None = None,
) -> Tensor | None:
    """``product(x, weight)`` by our kernels, which give no gradient for a weight, with one.

    The weight's inputs are its last dimension, and ``experts`` is as for ``grouped_linear``.
    """
    out = product(x.detach(), weight.detach())
    return None if out is None else _MatmulGradients.apply(out, x, weight, experts)  # type: ignore[no-untyped-call]
