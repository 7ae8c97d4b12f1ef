"""A layer's forward and backward pass, on real local tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fewbits.kernels import PackedMatrix, cast_fp8, largest_magnitudes

from .. import _internals
from .._distributed.ranks import maximum_over
from .._scales.compute import compute_scale
from .._scales.schedule import update_after_backward
from . import fp4
from .call import Call, Saved
from .matmul import quantized_matmul
from .recipes import EACH_ROW, RECIPES, WHOLE
from .state import LayerState


def _shared_amax(x: Tensor, role: str, call: Call) -> Tensor | None:
    """The amax over all ranks, where one scale covers several shards. None for block scales."""
    down, across = call.groups_of(role)
    block = getattr(RECIPES[call.recipe], role).block
    if block == WHOLE:
        return maximum_over(largest_magnitudes(x), down + across)
    if block != EACH_ROW:
        return None
    rows, cols = largest_magnitudes(x, lines=True).split(list(x.shape))
    return torch.cat([maximum_over(rows, across), maximum_over(cols, down)])


def _delayed_scale(layer: LayerState, x: Tensor, role: str, call: Call) -> Tensor:
    meta = layer.scaling_metas[role]
    table = meta._synced_table(x.device)
    if table.has_history(meta):
        return meta.scale.to(x.device)
    amax = _shared_amax(x, role, call)
    assert amax is not None
    return compute_scale(amax, meta.scale, meta.qtype, margin=meta.margin)


def _cast(
    layer: LayerState,
    x: Tensor,
    role: str,
    call: Call,
    wanted: tuple[bool, bool],
    scale: Tensor | None = None,
) -> tuple[Any, Any, Any]:
    """The casts of ``x`` and of ``x.T``, each if it is wanted, and in FP8 the amax."""
    recipe, amax = RECIPES[call.recipe], None
    if recipe.is_fp4:
        return *fp4.cast_operand(layer, x, role, call, wanted), None
    if scale is None and call.delayed:
        scale = _delayed_scale(layer, x, role, call)
    elif scale is None and call.splits:
        amax = _shared_amax(x, role, call)
    scheme = getattr(recipe, role)
    return cast_fp8(x, scheme, scale=scale, amax=amax, straight=wanted[0], transposed=wanted[1])


def _cast_weight(
    layer: LayerState, weight: Tensor, call: Call, flip: bool, scale: Tensor | None = None
) -> tuple[PackedMatrix, Tensor]:
    straight, transposed, amax = _cast(layer, weight, "weight", call, (not flip, flip), scale)
    return transposed if flip else straight, amax


def forward(
    layer: LayerState, x: Tensor, weight: Tensor, bias: Tensor | None, keep: bool, call: Call
) -> tuple[Tensor, Saved]:
    recipe = RECIPES[call.recipe]
    inputs, kept, input_amax = _cast(layer, x, "input", call, (True, keep))
    weights, weight_amax = _cast_weight(layer, weight, call, flip=call.inputs_first)
    out = quantized_matmul(inputs, weights, call.recipe, call.dtype, bias)
    vars(layer)["_last_dtype"] = call.dtype
    if call.delayed:
        table = layer.scaling_metas["input"]._synced_table()
        table.replicas.notice(layer._sharding.mesh)
        # A reentrant checkpoint is about to start a backward pass of its own.
        if _internals.is_in_backward():
            update_after_backward(table)
    if recipe.stochastic and _internals.is_in_backward():
        update_after_backward(layer._noise[0])
    if call.training and layer._monitor is not None and not _internals.is_in_backward():
        layer._monitor.record("input", x, inputs)
        layer._monitor.record("weight", weight.T if call.inputs_first else weight, weights)
    statistics = x.new_empty(0, dtype=torch.float32)
    if recipe.weight.block == WHOLE:
        # An empty shard has no scale, but must join the other ranks' collectives all the same.
        inverse = weights.scales[0, 0] if weight.numel() else torch.ones_like(weight_amax)
        statistics = torch.stack([inverse, input_amax, weight_amax])
    elif kept is not None and kept.global_scale is not None:
        statistics = kept.global_scale.view(1)
    if kept is None:
        return out, Saved(inputs.codes.new_empty(0, 0), inputs.scales.new_empty(0, 0), statistics)
    return out, Saved(kept.codes, kept.scales, statistics)


def weight_grad_dtype(weight: Tensor, call: Call) -> torch.dtype:
    """The compute dtype, as under autocast, unless that is fp16, which could overflow."""
    return weight.dtype if call.dtype == torch.float16 else call.dtype


def backward(
    layer: LayerState,
    grad: Tensor,
    weight: Tensor,
    saved: Saved,
    wanted: tuple[bool, bool],
    call: Call,
) -> tuple[Tensor, Tensor]:
    """The gradients of the input and of the weight; empty where they are not wanted."""
    recipe = RECIPES[call.recipe]
    monitor = layer._monitor if call.training else None
    straight = wanted[0] or monitor is not None
    grads, grads_transposed, grad_amax = _cast(layer, grad, "ograd", call, (straight, wanted[1]))
    input_grad, weight_grad = grad.new_empty(0), grad.new_empty(0)
    if wanted[0]:
        # The weight is cast again, because FSDP2 could not free a saved copy.
        scale = saved.statistics[0].reciprocal() if recipe.weight.block == WHOLE else None
        weights, _ = _cast_weight(layer, weight, call, not call.inputs_first, scale)
        input_grad = quantized_matmul(grads, weights, call.recipe, call.dtype)
    if wanted[1]:
        global_scale = saved.statistics[0] if recipe.input.has_global_scale else None
        codes, scales = saved.codes.contiguous(), saved.scales.contiguous()
        inputs = PackedMatrix(recipe.input, grads_transposed.cols, codes, scales, global_scale)
        inputs.validate()
        a, b = (inputs, grads_transposed) if call.inputs_first else (grads_transposed, inputs)
        weight_grad = quantized_matmul(a, b, call.recipe, weight_grad_dtype(weight, call))
    if monitor is not None:
        monitor.record("ograd", grad, grads)
    if recipe.stochastic:
        update_after_backward(layer._noise[0])
    if call.delayed:
        # A compiled graph sends zeros to a layer that the loss did not use.
        statistics = saved.statistics * (grad_amax != 0)
        seen = {"input": statistics[1], "weight": statistics[2], "ograd": grad_amax}
        if wanted[1]:
            seen["wgrad"] = largest_magnitudes(weight_grad)
        for role, amax in seen.items():
            layer.scaling_metas[role].observe(amax)
        update_after_backward(layer.scaling_metas["input"]._synced_table())
    return input_grad, weight_grad
