"""A block-quantized matrix as plain tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ._scheme import Scheme


class PackedMatrix(NamedTuple):
    """Codes and scales. An element's value is ``decode(code) * (scale / global_scale)``.

    ``codes`` is uint8, one little-endian bit stream to a row. ``scales`` has one entry to a block.
    ``global_scale`` is None where the scheme has none. Otherwise it is an fp32 scalar, or a vector
    whose length divides the rows: each run of rows, such as an expert of a stack, has its own.
    """

    scheme: Scheme
    cols: int
    codes: Tensor
    scales: Tensor
    global_scale: Tensor | None = None

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    def slice_rows(self, start: int, stop: int) -> PackedMatrix:
        """Rows ``start`` to ``stop``. Scales are copied only if ``start`` cuts a block."""
        if not 0 <= start <= stop <= self.rows:
            raise IndexError(f"slice_rows: {start}:{stop} is not within {self.rows} rows.")
        scheme, height = self.scheme, self.scheme.block[0]
        if height is None:
            scales = self.scales if stop > start else self.scales[:0]
        elif start % height == 0:
            scales = self.scales[start // height : (stop + height - 1) // height]
        else:
            scheme = Scheme(scheme.element, (1, scheme.block[1]), scheme.scale)
            scales = self.scales[torch.arange(start, stop, device=self.scales.device) // height]
        global_scale = self._global_scale_of(start, stop)
        return PackedMatrix(scheme, self.cols, self.codes[start:stop], scales, global_scale)

    def _global_scale_of(self, start: int, stop: int) -> Tensor | None:
        """A scalar if one serves all these rows. It is copied only if they cut a run."""
        scale = self.global_scale
        if scale is None or not scale.ndim:
            return scale
        if start == stop:
            return scale[:0]
        run = self.rows // len(scale)
        if start // run == (stop - 1) // run:
            return scale[start // run]
        if start % run == stop % run == 0:
            return scale[start // run : stop // run]
        step = math.gcd(run, start, stop)
        return scale[torch.arange(start, stop, step, device=scale.device) // run]

    def _runs(self) -> Iterator[tuple[slice, PackedMatrix]]:
        """The runs of rows that have one global scale, which is all that a kernel takes."""
        if self.global_scale is None or not self.global_scale.ndim:
            yield slice(0, self.rows), self
            return
        run = self.rows // len(self.global_scale)
        for start in range(0, self.rows, run):
            yield slice(start, start + run), self.slice_rows(start, start + run)

    def validate(self) -> None:
        """Raises ValueError unless the tensors have the shapes and types that the scheme needs."""
        scheme, cols, codes, scales, global_scale = self
        if codes.ndim != 2 or cols < 0:
            raise ValueError(
                f"Packed codes must be a matrix with a column count of 0 or more, not shape "
                f"{tuple(codes.shape)} with {cols} columns."
            )
        rows, device = codes.shape[0], codes.device
        require_form("The packed codes", codes, scheme.codes_shape(rows, cols), torch.uint8, device)
        require_form(
            "The packed scales", scales, scheme.scales_shape(rows, cols), scheme.scale_dtype, device
        )
        if (global_scale is not None) != scheme.has_global_scale:
            need = "needs a" if scheme.has_global_scale else "has no"
            raise ValueError(f"{scheme} {need} global scale.")
        if global_scale is not None:
            runs = global_scale.shape[:1]
            if runs and (rows % runs[0] if runs[0] else rows):
                raise ValueError(
                    "The packed global scale must be a scalar, or a vector whose length divides "
                    f"the {rows} rows, not of shape {tuple(global_scale.shape)}."
                )
            require_form("The packed global scale", global_scale, runs, torch.float32, device)


def require_form(
    subject: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise ValueError(
            f"{subject} must be {dtype} of shape {tuple(shape)} on {device}, not {tensor.dtype} "
            f"of shape {tuple(tensor.shape)} on {tensor.device}."
        )
