"""A faster grouped matmul for CPUs, for the recipes that have one scale for a tensor.

Its FP8 values are those of ``one_by_one``. A tensor's scale can be given to each of its rows, so
one cast serves several experts. A transpose has the same values, so none is cast.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from fewbits.kernels import FloatFormat, PackedMatrix, Scheme, cast_fp8
from fewbits.kernels import _direct as direct

from .. import _internals
from .._linear.call import Call, Saved
from .._linear.matmul import multiply_on_cpu, operand_dtype
from .._linear.recipes import EACH_ROW, RECIPES, WHOLE
from .group import Group

_BATCH_VALUES = 1 << 21  # bounds the dequantized copies; smaller batches cost more in calls


def serves(x: Tensor, call: Call) -> bool:
    return x.device.type == "cpu" and RECIPES[call.recipe].input.block == WHOLE


def empty_saved(x: Tensor, experts: int, keep: bool, call: Call) -> Saved:
    """The input's codes, and a scale for each expert."""
    return Saved(
        x.new_zeros(x.shape if keep else (0, 0), dtype=torch.uint8),
        x.new_zeros((experts, 1) if keep else (0, 0), dtype=torch.float32),
        x.new_empty(0, dtype=torch.float32),
    )


def _batches(group: Group) -> Iterator[tuple[slice, slice, list[int]]]:
    """Runs of experts that all have rows, those rows, and how many each expert has."""
    (_, height, width), runs, values = group.weight.shape, list[list[int]](), 0
    for expert in group.busy_experts():
        own = height * width + group.size(expert) * (height + width)
        if not runs or runs[-1][-1] != expert - 1 or values + own > _BATCH_VALUES:
            runs.append([])
            values = 0
        runs[-1].append(expert)
        values += own
    for run in runs:
        first, stop = run[0], run[-1] + 1
        yield slice(first, stop), group.rows(first, stop), list(map(group.size, run))


@functools.cache
def _by_rows(element: FloatFormat) -> Scheme:
    return Scheme(element, EACH_ROW)


def _cast(group: Group, x: Tensor, role: str, sizes: list[int], watched: bool) -> PackedMatrix:
    """Each run of rows gets the scale that it would have alone."""
    amax = direct.maxima(x, True)
    for run in amax[: len(x)].split(sizes):
        run.fill_(run.amax())
    scheme = _by_rows(getattr(RECIPES[group.call.recipe], role).element)
    packed = cast_fp8(x, scheme, amax=amax)[0]
    assert packed is not None
    if watched and group.call.training and group.layer._monitor is not None:
        runs = (t.split(sizes) for t in (x, packed.codes, packed.scales))
        for values, *parts in zip(*runs, strict=True):
            group.layer._monitor.record(role, values, PackedMatrix(scheme, x.shape[1], *parts))
    return packed


def _decoded(group: Group, packed: PackedMatrix) -> Tensor:
    values: Tensor = direct.dequantize(operand_dtype(packed.codes.device, group.call.dtype), packed)
    return values


def _rounded_weights(group: Group, experts: slice, watched: bool) -> Tensor:
    """[experts, in, out]"""
    stack = group.weight[experts]
    packed = _cast(group, stack.flatten(0, 1), "weight", [stack.shape[1]] * len(stack), watched)
    rounded = _decoded(group, packed).view(stack.shape)
    return rounded if group.call.inputs_first else rounded.mT


def forward(
    group: Group, x: Tensor, bias: Tensor | None, keep: bool, out: Tensor, saved: Saved
) -> None:
    vars(group.layer)["_last_dtype"] = group.call.dtype
    watched = not _internals.is_in_backward()  # a recomputation would count twice
    for experts, rows, sizes in _batches(group):
        packed = _cast(group, x[rows], "input", sizes, watched)
        if keep:
            saved.codes[rows] = packed.codes
            saved.scales[experts] = torch.stack([run[0] for run in packed.scales.split(sizes)])
        inputs = _decoded(group, packed).split(sizes)
        weights = _rounded_weights(group, experts, watched)
        biases = [None] * len(sizes) if bias is None else bias[experts].to(out.dtype)
        for operands in zip(inputs, weights, out[rows].split(sizes), biases, strict=True):
            multiply_on_cpu(*operands)


def backward(
    group: Group, grad: Tensor, saved: Saved, of_input: Tensor | None, of_weight: Tensor | None
) -> None:
    scheme = _by_rows(RECIPES[group.call.recipe].input.element)
    for experts, rows, sizes in _batches(group):
        grads = _decoded(group, _cast(group, grad[rows], "ograd", sizes, True)).split(sizes)
        if of_input is not None:
            weights = _rounded_weights(group, experts, False).mT
            for operands in zip(grads, weights, of_input[rows].split(sizes), strict=True):
                multiply_on_cpu(*operands)
        if of_weight is not None:
            scales = saved.scales[experts].repeat_interleave(torch.tensor(sizes, device="cpu"), 0)
            codes = saved.codes[rows].contiguous()
            (packed := PackedMatrix(scheme, codes.shape[1], codes, scales)).validate()
            inputs = _decoded(group, packed).split(sizes)
            pair = (inputs, grads) if group.call.inputs_first else (grads, inputs)
            for a, b, out in zip(*pair, of_weight[experts], strict=True):
                multiply_on_cpu(a.T, b, out)
