"""The formats that a matmul's input can be rounded to."""

from __future__ import annotations

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ._packed import require_form

Activations = Literal["int8", "fp8", "fp8-block", "mxfp8", "nvfp4", "mxfp4"]
# Consecutive values of a row that share an int8 scale. With 32, a model drifts 1.7 times as far.
INT8_BLOCK = 16
_CALIBRATED = "fp8", "nvfp4"


class InputRounding(NamedTuple):
    """A format, and its calibrated scale: an fp32 scalar, or one for each expert of a stack."""

    activations: str
    input_scale: Tensor | None = None

    def of_expert(self, index: int) -> InputRounding:
        scale = self.input_scale
        return self if scale is None or not scale.ndim else self._replace(input_scale=scale[index])


def input_rounding(
    operation: str,
    activations: str | None,
    input_scale: Tensor | None,
    device: torch.device,
    num_experts: int | None = None,
) -> InputRounding | None:
    """The validated pair, or None for exact inputs."""
    if activations is not None and activations not in get_args(Activations):
        choices = ", ".join(map(repr, get_args(Activations)))
        raise ValueError(
            f"{operation}: activations must be None or one of {choices}, not {activations!r}."
        )
    if input_scale is not None:
        if activations not in _CALIBRATED:
            raise ValueError(
                f"{operation}: only 'fp8' and 'nvfp4' activations take an input_scale, not "
                f"{activations!r}."
            )
        shape = (num_experts,) if input_scale.ndim and num_experts is not None else ()
        require_form(f"{operation}: input_scale", input_scale, shape, torch.float32, device)
        input_scale = input_scale.contiguous()
    return None if activations is None else InputRounding(activations, input_scale)
