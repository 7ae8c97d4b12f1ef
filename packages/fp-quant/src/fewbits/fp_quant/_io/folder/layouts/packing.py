"""Checks a foreign weight's codes and scales, and makes a packed matrix of them as they are."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fewbits.kernels import E4M3, E8M0, FloatFormat, PackedMatrix, Scheme

from ...._tensor.rows import join_rows, multipliers

# Each expert of a stack is checked on its own, however few bytes it has.
MAX_EXPERTS = 4096
Block = tuple[int | None, int | None]

_BYTES = torch.uint8, torch.int8
_SCALE_FORMATS = {torch.uint8: E8M0, torch.float8_e8m0fnu: E8M0, torch.float8_e4m3fn: E4M3}


class Recipe(NamedTuple):
    """One way in which the settings say that layers are quantized."""

    element: FloatFormat
    block: Block
    # One of our names for activations, or else a description for the user.
    activations: str | None = None
    needs_input_scale: bool = False


def dynamic_fp8(width: int | None, powers_of_two: bool = False) -> str:
    """E4M3 activations with a scale for each ``width`` values of a row, or for the whole row."""
    names = {(None, False): "fp8", (128, False): "fp8-block", (32, True): "mxfp8"}
    kind = "power-of-two scale" if powers_of_two else "scale"
    return names.get(
        (width, powers_of_two), f"FP8 with a {kind} for each {width or 'row of'} values"
    )


def positive_scales(entry: str, scales: Tensor, experts: int) -> Tensor:
    """An fp32 scalar, or a vector with an entry for each expert."""
    if not scales.is_floating_point() or scales.numel() not in (1, experts):
        raise ValueError(
            f"{entry!r} is {scales.dtype} of shape {tuple(scales.shape)}, but must be one "
            "floating-point number for each matrix"
        )
    scales = scales.float().flatten().squeeze()
    if not ((scales > 0) & scales.isfinite() & scales.reciprocal().isfinite()).all():
        raise ValueError(f"{entry!r} must be positive and finite, but holds {scales.min()}")
    return scales


class Stack:
    """The codes and block scales of one matrix, or of several experts along the first dimension."""

    def __init__(self, name: str, codes: Tensor, scales: Tensor) -> None:
        if codes.dtype not in (*_BYTES, torch.float8_e4m3fn) or codes.ndim not in (2, 3):
            raise ValueError(f"{name!r} is {codes.ndim}-D {codes.dtype}, not an FP4 or E4M3 matrix")
        if not codes.numel() or codes.shape[:-2].numel() > MAX_EXPERTS:
            raise ValueError(
                f"{name!r} has shape {tuple(codes.shape)}, but needs an element and at most "
                f"{MAX_EXPERTS} experts"
            )
        if scales.dtype not in _SCALE_FORMATS and not scales.is_floating_point():
            raise ValueError(f"{name!r} has a scale of {scales.dtype}, which is no known format")
        self.name, self.experts = name, codes.shape[:-2].numel()
        if codes.ndim == 2:
            scales = scales[None]
        elif scales.numel() == 1:
            scales = scales.reshape(1).expand(self.experts)
        elif scales.shape[:1] != codes.shape[:1]:
            raise ValueError(f"{name!r} does not have scales for each of its experts")
        self._codes, self._scales = codes.reshape(self.experts, *codes.shape[-2:]), scales

    def _size(self, recipe: Recipe) -> tuple[int, int]:
        return self._codes.shape[1], self._codes.shape[2] * 8 // recipe.element.bits

    def _fits(self, recipe: Recipe) -> bool:
        scheme, scales, size = (
            Scheme(recipe.element, recipe.block),
            self._scales[0],
            self._size(recipe),
        )
        return (
            (recipe.element == E4M3) == (self._codes.dtype not in _BYTES)
            and scheme.codes_shape(*size) == self._codes.shape[1:]
            and scheme.scales_shape(*size)
            == (scales.shape if scales.ndim == 2 else (scales.numel(), 1))
        )

    def fitting(self, recipes: list[Recipe]) -> list[Recipe]:
        """The recipes that these tensors could have, less those that come to the same here."""
        found: dict[Recipe, Recipe] = {}
        for recipe in filter(self._fits, recipes):
            rows, cols = self._size(recipe)
            block = min(recipe.block[0] or rows, rows), min(recipe.block[1] or cols, cols)
            found.setdefault(recipe._replace(block=block), recipe)
        if not found:
            raise ValueError(
                f"the {tuple(self._scales.shape[1:])} scales of {self.name!r}, whose codes are "
                f"{tuple(self._codes.shape[1:])} {self._codes.dtype}, do not fit any format that "
                "its quantization settings declare"
            )
        return list(found.values())

    def packed(self, recipe: Recipe, global_scale: Tensor | None) -> PackedMatrix:
        scale = _SCALE_FORMATS.get(self._scales.dtype) or torch.float32
        if (global_scale is not None) != (scale == E4M3):
            raise ValueError(
                f"{self.name!r} needs a global scale with E4M3 scales, and none otherwise"
            )
        scheme, size = Scheme(recipe.element, recipe.block, scale), self._size(recipe)
        scales = self._scales.float() if scale is torch.float32 else self._scales.view(torch.uint8)
        if scale == E8M0 and recipe.block[0] != 1:  # so that DeepSeek-V4's blocks are fp8-block
            scales, scheme = multipliers(scales, scheme, None), Scheme(recipe.element, recipe.block)
        matrices = []
        for index, codes in enumerate(self._codes.view(torch.uint8)):
            divisor = None if global_scale is None else global_scale.expand(self.experts)[index]
            its = scales[index].reshape(scheme.scales_shape(*size)).contiguous()
            is_finite = multipliers(its, scheme, divisor).isfinite().all()
            if not is_finite or (scheme.element == E4M3 and (codes | 0x80).max() == 0xFF):
                raise ValueError(f"{self.name!r} holds NaN or infinite values")
            matrices.append(PackedMatrix(scheme, size[1], codes, its, divisor))
        return join_rows(matrices)
