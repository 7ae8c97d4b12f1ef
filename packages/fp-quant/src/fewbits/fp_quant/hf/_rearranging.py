"""Runs transformers' conversions, which stack, split and transpose weights, on packed ones."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fewbits.kernels import PackedMatrix, Scheme

from .._tensor.quantized import QuantizedTensor, swap_last, wrap
from .._tensor.rows import join_rows, take_rows

Tensors = dict[str, Tensor]


class _InputRounding:
    """The activations and input scales of tensors whose rows are numbered through all in turn."""

    def __init__(self, name: str, tensors: list[QuantizedTensor]) -> None:
        self._name, self._scales, self._activations = name, None, tensors[0].activations
        scales = [each.input_scale for each in tensors]
        if len({(each.activations, each.input_scale is None) for each in tensors}) > 1:
            self._activations = None
            warnings.warn(
                f"transformers joins {name!r} with weights whose inputs are rounded differently, "
                "so the inputs of all stay unrounded.",
                stacklevel=1,
            )
        elif scales[0] is not None:
            self._scales = torch.cat(
                [
                    scale.cpu().repeat_interleave(each.packed.rows // scale.numel())
                    for each, scale in zip(tensors, scales, strict=True)
                    if scale is not None
                ]
            )

    def of(self, rows: Tensor, device: torch.device) -> dict[str, Any]:
        """For a matrix or a stack of them, given the number of each of its rows."""
        if self._scales is None:
            return {"activations": self._activations}
        low, high = self._scales[rows].aminmax(dim=-1)
        if not torch.equal(low, high):
            warnings.warn(
                f"transformers joins {self._name!r} with weights that have other input scales. "
                "They all take the one with the widest range, as in vLLM.",
                stacklevel=1,
            )
        scale = low if self._activations == "nvfp4" else high
        scale = scale.flatten()[0] if scale.min() == scale.max() else scale
        return {"activations": self._activations, "input_scale": scale.to(device, copy=True)}


def _dequantized(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor


def on_packed_rows(convert: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
    """Runs a conversion on row numbers instead of values, then moves the packed rows alike."""
    packed = [tensor for tensor in tensors.values() if isinstance(tensor, QuantizedTensor)]
    first = next(iter(tensors))
    if len(packed) < len(tensors):
        if packed:
            warnings.warn(
                f"transformers joins {first!r} with other weights, of which only some are "
                "quantized. Those are dequantized.",
                stacklevel=1,
            )
        return convert({name: _dequantized(tensor) for name, tensor in tensors.items()})
    matrices, rounding = [tensor.packed for tensor in packed], _InputRounding(first, packed)
    counts = [matrix.rows for matrix in matrices]
    numbers = torch.arange(sum(counts)).split(counts)
    try:
        if any(tensor._transposed for tensor in packed):
            raise ValueError("its columns move")
        shapes = convert({n: torch.empty(t.shape, device="meta") for n, t in tensors.items()})
        # Two columns, because transformers 5.17 squeezes a single one away.
        stand_ins = (
            torch.stack([rows.view(t.shape[:-1])] * 2, -1)
            for rows, t in zip(numbers, packed, strict=True)
        )
        results: Tensors = {}
        moved = convert(dict(zip(tensors, stand_ins, strict=True)))
        for name, result in shapes.items():
            order = moved[name][..., 0]
            rows = take_rows(matrices, order.flatten())
            if moved[name].shape != (*result.shape[:-1], 2) or result.shape[-1] != rows.cols:
                raise ValueError("its columns move")
            inputs = rounding.of(order, rows.codes.device)
            results[name] = wrap(rows, result.shape, packed[0].dtype, **inputs)
    except (ValueError, RuntimeError, KeyError) as error:
        raise ValueError(
            f"transformers rearranges {first!r} in a way that would need it to be quantized "
            f"again: {error}."
        ) from error
    return results


def swap_inputs_and_outputs(name: str, stack: QuantizedTensor) -> QuantizedTensor:
    """For experts that are stored as [experts, inputs, outputs]. Matmuls need rows of inputs."""
    if stack._transposed:
        return stack.transpose(1, 2)  # type: ignore[return-value]
    if stack.scheme.element.bits != 8:
        raise ValueError(f"{name!r} has its {stack.scheme} blocks along its outputs.")
    whole, height, matrices = stack.packed, stack.shape[1], []
    for start in range(0, whole.rows, height):
        scheme, _, codes, scales, divisor = whole.slice_rows(start, start + height)
        scheme = Scheme(scheme.element, scheme.block[::-1], scheme.scale)
        parts = codes.T.contiguous(), scales.T.contiguous(), divisor
        matrices.append(PackedMatrix(scheme, height, *parts))
    return wrap(join_rows(matrices), swap_last(stack.shape), stack.dtype, **stack._rounding)
