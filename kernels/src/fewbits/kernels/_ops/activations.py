"""The rounding of a matmul's input as an op of its own, for weights that are not packed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._activations import Activations, InputRounding, input_rounding
from .._backends.dispatch import backend_for
from .registry import define, differentiable, require_kernel_dtype


def round_activations(
    x: Tensor, activations: Activations, *, input_scale: Tensor | None = None
) -> Tensor:
    """The fp32 values that ``packed_linear`` multiplies for these ``activations``.

    Each row, along the last dimension, is rounded by itself, and ties go to even. A row that holds
    NaN or infinity becomes all NaN, a row of zeros stays so, and a finite row stays finite. An
    outlier costs precision only to the values that share a scale with it. Gradients pass straight
    through.

    - ``"int8"`` has a scale of amax / 127 for each 16 values.
    - ``"fp8"`` is E4M3 with a scale for the row, or ``input_scale``, which multiplies.
    - ``"fp8-block"`` is E4M3 with a scale for each 128 values.
    - ``"nvfp4"`` has a global scale for the row, or ``input_scale``, which divides.
    - ``"mxfp4"`` and ``"mxfp8"`` take the next scale up for a maximum from 1.75 * 2^n up.

    Values beyond the range of an ``input_scale`` saturate. If it is not positive and finite, all
    values are NaN.
    """
    return _differentiable_round(x, activations, input_scale)


def _allocate_round(x: Tensor, activations: str, input_scale: Tensor | None) -> Tensor:
    require_kernel_dtype("round_activations", "the input", x.dtype)
    if not x.ndim:
        raise ValueError("round_activations: the input must have rows, but it is a scalar.")
    input_rounding("round_activations", activations, input_scale, x.device)
    return x.new_empty(x.shape, dtype=torch.float32)


def _round(x: Tensor, activations: str, input_scale: Tensor | None) -> Tensor:
    out = _allocate_round(x, activations, input_scale)
    if out.numel():
        backend_for(x).round_input(x.contiguous(), InputRounding(activations, input_scale), out)
    return out


_round_op = define(
    "round_activations(Tensor x, str activations, Tensor? input_scale) -> Tensor",
    _allocate_round,
    _round,
)


class _Round(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _round_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.dtype = inputs[0].dtype

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.to(ctx.dtype), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[0].to(torch.float32, copy=True)


_differentiable_round = differentiable(_round_op, _Round)
