"""The fused AdamW step on an 8-bit first moment and a 16-bit second moment."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._backends.dispatch import backend_for
from .._backends.reference.training import moment_unit
from .._backends.training_args import AdamStep
from .._formats import E4M3
from .._key import WORD
from .._packed import require_form
from .codec import decode, encode
from .registry import define, require_kernel_dtype


def adamw_step_(
    param: Tensor,
    grad: Tensor,
    codes: Tensor,
    squares: Tensor,
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    noise: int,
    decoupled: bool = True,
    maximize: bool = False,
) -> None:
    """Step number ``step``, from 1, of torch's AdamW, in place and in one pass.

    ``squares`` is the second moment in bf16, and ``codes`` the first as ``adamw_moment`` reads it.
    Both start as zeros. They, and a 16-bit parameter, are rounded stochastically by ``noise`` plus
    the flat index, so ``noise`` must be 32 fresh random bits. Gradients beyond 2^63 are clipped to
    it, and one that is not finite makes its parameter NaN.
    """
    beta1, beta2 = betas
    if step < 1 or not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(
            f"adamw_step_: needs a step of 1 or more and betas in [0, 1), not {step} and {betas}."
        )
    sign = -1.0 if maximize else 1.0
    numbers = [
        *((0.0, 1 - lr * weight_decay) if decoupled else (sign * weight_decay, 1.0)),
        *(beta1, sign * (1 - beta1), beta2, 1 - beta2),
        1 / math.sqrt(1 - beta2**step),
        eps,
        lr / (1 - beta1**step),
    ]
    _adamw_op(param, grad, codes, squares, numbers, noise)


def adamw_moment(codes: Tensor, squares: Tensor) -> Tensor:
    """The first moment in fp32: E4M3, in units of the power of two nearest to the second's root."""
    return decode(codes, E4M3) * moment_unit(squares)


def encode_adamw_moment(moment: Tensor, squares: Tensor) -> Tensor:
    """The inverse of ``adamw_moment``, to the nearest code. ``squares`` must be in bf16 already."""
    if squares.dtype != torch.bfloat16:
        raise TypeError(f"encode_adamw_moment: squares must be bfloat16, not {squares.dtype}.")
    return encode(moment.float() / moment_unit(squares), E4M3)


def _check_adamw(param: Tensor, grad: Tensor, codes: Tensor, squares: Tensor, *_: Any) -> None:
    require_kernel_dtype("adamw_step_", "the parameter", param.dtype)
    require_form("adamw_step_: the gradient", grad, param.shape, param.dtype, param.device)
    require_form("adamw_step_: the first moment", codes, param.shape, torch.uint8, param.device)
    require_form(
        "adamw_step_: the second moment", squares, param.shape, torch.bfloat16, param.device
    )


def _adamw(
    param: Tensor, grad: Tensor, codes: Tensor, squares: Tensor, numbers: list[float], noise: int
) -> None:
    _check_adamw(param, grad, codes, squares)
    if not param.numel():
        return
    step, written = AdamStep._make((*numbers, noise & WORD)), (param, codes, squares)
    dense = [tensor.detach().contiguous() for tensor in written]
    backend_for(param).adamw(dense[0], grad.contiguous(), dense[1], dense[2], step)
    for tensor, result in zip(written, dense, strict=True):
        if not tensor.is_contiguous():
            tensor.detach().copy_(result)
        torch.autograd.graph.increment_version(tensor)


_adamw_op = define(
    "adamw_step(Tensor(a!) param, Tensor grad, Tensor(b!) codes, Tensor(c!) squares,"
    " float[] numbers, SymInt noise) -> ()",
    _check_adamw,
    _adamw,
)
