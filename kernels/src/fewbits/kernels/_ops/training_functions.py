"""The public functions of FP8 training."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._backends.reference.training import moment_unit
from .._backends.training_args import EACH_ROW, MEASURED_BLOCKS
from .._formats import E4M3
from .._packed import PackedMatrix
from .._scheme import Scheme
from . import training as ops
from .functions import decode, encode


def largest_magnitudes(x: Tensor, *, lines: bool = False) -> Tensor:
    """The matrix's amax in fp32, or with ``lines`` that of each row and then of each column.

    It is NaN where a NaN is among the values, and zero where there are none.
    """
    amax: Tensor = ops.maxima(x.detach(), lines)
    return amax


def cast_fp8(
    x: Tensor,
    scheme: Scheme,
    *,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    straight: bool = True,
    transposed: bool = False,
) -> tuple[PackedMatrix | None, PackedMatrix | None, Tensor]:
    """The casts of ``x`` and of ``x.T``, each if asked for, and the largest magnitude of ``x``.

    A block is multiplied by the largest power of two, up to 2^126, that keeps it in range, and the
    inverse is stored. A block that is not finite becomes NaN. ``amax`` replaces what
    ``largest_magnitudes`` would find for a scale per row or per matrix. ``scale``, a positive
    scalar, replaces the matrix's scale: then finite values may saturate, and the others become NaN.
    """
    if not isinstance(scheme, Scheme):
        raise TypeError(f"cast_fp8: scheme must be a Scheme, not {scheme!r}.")
    if scale is not None and amax is not None:
        raise ValueError("cast_fp8: give scale= or amax=, not both.")
    given = amax if scale is None else scale
    if given is None and scheme.block not in MEASURED_BLOCKS:
        given = largest_magnitudes(x, lines=scheme.block == EACH_ROW)
    out = ops.cast(x.detach(), scheme._spec, given, scale is not None, straight, transposed)
    return (
        PackedMatrix(scheme, x.shape[1], out[0], out[1]) if straight else None,
        PackedMatrix(scheme, x.shape[0], out[2], out[3]) if transposed else None,
        out[4],
    )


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
    ops.adamw_(param, grad, codes, squares, numbers, noise)


def adamw_moment(codes: Tensor, squares: Tensor) -> Tensor:
    """The first moment in fp32: E4M3, in units of the power of two nearest to the second's root."""
    return decode(codes, E4M3) * moment_unit(squares)


def encode_adamw_moment(moment: Tensor, squares: Tensor) -> Tensor:
    """The inverse of ``adamw_moment``, to the nearest code. ``squares`` must be in bf16 already."""
    if squares.dtype != torch.bfloat16:
        raise TypeError(f"encode_adamw_moment: squares must be bfloat16, not {squares.dtype}.")
    return encode(moment.float() / moment_unit(squares), E4M3)
