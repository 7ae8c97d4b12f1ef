"""One matmul for all the experts of a packed stack, and its derivatives."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._activations import Activations, InputRounding, input_rounding
from .._backends import cuda
from .._backends.dispatch import backend_for, keeping_backend
from .._backends.forced import forced_backend
from .._backends.reference.composed import expert_by_expert
from .._packed import PackedMatrix
from .linear import check_operands, multiply
from .registry import PACKED_SCHEMA, define, differentiable, from_arguments, to_arguments


def grouped_linear(
    x: Tensor,
    weight: PackedMatrix,
    experts: Tensor,
    bias: Tensor | None = None,
    *,
    num_experts: int,
    transposed: bool = False,
    activations: Activations | None = None,
    input_scale: Tensor | None = None,
) -> Tensor:
    """``packed_linear`` of each row of ``x`` with the expert that ``experts`` names for it.

    ``weight`` holds the rows of ``num_experts`` matrices, one after another. ``bias`` has a row for
    each expert, and ``input_scale`` is a scalar or has an entry for each. ``experts`` is int32 or
    int64 in any order. It has the shape of ``x`` without its last dimension, or one dimension
    more if each row goes to several experts. The result has its shape, and then the output
    features. The index ``num_experts`` stands for no expert and gives zeros; others out of range
    raise IndexError, which on a GPU is a device-side assertion.
    """
    options = num_experts, transposed, *to_arguments(weight), activations, input_scale
    return _differentiable_grouped(x, experts, bias, *options)


def _allocate_grouped(
    x: Tensor,
    experts: Tensor,
    bias: Tensor | None,
    num_experts: int,
    transposed: bool,
    packed: PackedMatrix,
) -> Tensor:
    if num_experts < 1 or packed.rows % num_experts:
        raise ValueError(
            f"grouped_linear: {packed.rows} rows cannot be those of {num_experts} experts."
        )
    features = check_operands("grouped_linear", x, bias, transposed, packed, num_experts)
    if experts.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"grouped_linear: experts must be int32 or int64, not {experts.dtype}.")
    rows = x.shape[:-1]
    fits = experts.ndim <= x.ndim and experts.shape[: len(rows)] == rows
    if not fits or experts.device != x.device:
        raise ValueError(
            f"grouped_linear: experts must have shape {tuple(rows)}, or one more dimension, on "
            f"{x.device}, not {tuple(experts.shape)} on {experts.device}."
        )
    return x.new_empty(*experts.shape, features)


def _split_experts(
    ids: Tensor, rounding: InputRounding | None, num_experts: int, parts: int
) -> tuple[Tensor, InputRounding | None]:
    """The same work, with each of an expert's runs of rows as an expert of its own."""
    ids = ids[:, None]
    ids = ids * parts + torch.arange(parts, device=ids.device) * (ids != num_experts)
    if rounding and rounding.input_scale is not None and rounding.input_scale.ndim:
        rounding = rounding._replace(input_scale=rounding.input_scale.repeat_interleave(parts))
    return ids.flatten(), rounding


def _grouped(
    x: Tensor,
    experts: Tensor,
    bias: Tensor | None,
    num_experts: int,
    transposed: bool,
    *rest: Any,
    fill: bool = True,
) -> Tensor:
    packed, (activations, input_scale) = from_arguments(*rest[:5]), rest[5:]
    out = _allocate_grouped(x, experts, bias, num_experts, transposed, packed)
    rounding = input_rounding("grouped_linear", activations, input_scale, x.device, num_experts)
    if not (fill and out.numel()):
        return out
    backend, scale = backend_for(x), packed.global_scale
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).contiguous()
    ids = experts.reshape(-1).long()
    parts = 1
    if scale is not None and scale.ndim:  # each expert gets whole runs, and so scales of its own
        parts = math.lcm(len(scale), num_experts) // num_experts
        if len(scale) % num_experts:
            repeats = parts * num_experts // len(scale)
            packed = packed._replace(global_scale=scale.repeat_interleave(repeats))
    is_straight = x.numel() and not transposed
    if is_straight and parts > 1:  # as where gate and up have a global scale each
        ids, rounding = _split_experts(ids, rounding, num_experts, parts)
        num_experts *= parts
    bias = None if bias is None else bias.contiguous().view(num_experts, -1)
    work = rows, packed, bias, out.view(len(ids), -1), rounding, ids.contiguous(), num_experts
    if is_straight:
        backend.grouped_linear(*work)
    elif not (x.numel() and backend is cuda) or cuda.transposed_experts(*work) is None:
        single = functools.partial(multiply, backend, transposed)
        expert_by_expert(single, single, *work)
    return out


_grouped_op = define(
    "grouped_linear(Tensor x, Tensor experts, Tensor? bias, int num_experts, bool transposed, "
    f"{PACKED_SCHEMA}, str? activations, Tensor? input_scale) -> Tensor",
    functools.partial(_grouped, fill=False),
    _grouped,
)


class _Grouped(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _grouped_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, experts, bias, ctx.num_experts, ctx.transposed, ctx.scheme, ctx.cols = inputs[:7]
        ctx.is_shared = experts.ndim == x.ndim
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.backend = forced_backend.get()
        ctx.save_for_backward(experts, *inputs[7:10])
        ctx.save_for_forward(experts, *inputs[7:10])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            with keeping_backend(ctx.backend):
                grad_x = _exactly(ctx, grad, None, not ctx.transposed)
            grad_x = grad_x.sum(-2) if ctx.is_shared else grad_x
        if ctx.needs_input_grad[2]:
            rows = torch.atleast_2d(grad).flatten(0, -2).float()
            sums = rows.new_zeros(ctx.num_experts + 1, rows.shape[1])
            sums = sums.index_add(0, ctx.saved_tensors[0].flatten(), rows)
            grad_bias = sums[:-1].to(ctx.bias_dtype)
        return grad_x, None, grad_bias, *[None] * 9

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _exactly(ctx, tangents[0], tangents[2], ctx.transposed)


def _exactly(ctx: Any, x: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    experts, *parts = ctx.saved_tensors
    weight = ctx.num_experts, transposed, ctx.scheme, ctx.cols, *parts
    return _differentiable_grouped(x, experts, bias, *weight, None, None)


_differentiable_grouped = differentiable(_grouped_op, _Grouped)
