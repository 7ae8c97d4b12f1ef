"""Converts tensors that DeepSpeed's own kernels packed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from fewbits.kernels import E4M3, E5M2, FloatFormat, PackedMatrix, Scheme

from .._tensor.quantized import QuantizedTensor, assemble, matrix_shape
from .._validation import is_shape
from .config import QuantizationConfig
from .layout import Layout, group_scheme

# DeepSpeed has no NaN and no infinity: it uses those codes for numbers, up to 480 and 114688.
_E4M3_TO_480 = FloatFormat(4, 3)
_E5M6 = FloatFormat(5, 6, "ieee")


def _halved_in_twelve_bits(packed: PackedMatrix) -> PackedMatrix:
    """Its largest E5M2 values fit no format of ours, but half of each value fits E5M6 exactly."""
    signs, magnitudes = packed.codes.int() >> 7, (packed.codes.int() & 0x7F) << 4
    binade = 1 << _E5M6.mantissa_bits
    halves = torch.where(magnitudes >= 2 * binade, magnitudes - binade, magnitudes >> 1)
    wide = signs << 11 | halves
    pairs = wide[:, ::2] | wide[:, 1::2] << 12
    codes = torch.stack([pairs >> shift & 0xFF for shift in (0, 8, 16)], -1).flatten(1).byte()
    return PackedMatrix(Scheme(_E5M6, packed.scheme.block), packed.cols, codes, packed.scales * 2)


def from_deepspeed(
    data: Tensor, shape: Sequence[int], config: QuantizationConfig | None = None
) -> QuantizedTensor:
    """The values of the bytes from DeepSpeed's ``FP_Quantize.quantize``, without rounding again.

    The bytes record neither ``shape`` nor ``config``, so both must be the original's. The last
    dimension must be a multiple of 8. A multiplier that is negative or not finite raises
    ValueError, as it usually means the wrong ``config``. E5M2 takes 12 bits a value afterwards.
    """
    config = config or QuantizationConfig()
    scheme = group_scheme(config.q_bits, config.mantissa_bits, config.group_size)
    shape = tuple(int(size) if isinstance(size, Integral) else size for size in shape)
    is_positive = is_shape(shape) and min(shape, default=0) > 0
    if not is_positive or math.gcd(shape[-1], config.group_size) % 8:
        raise ValueError(
            "from_deepspeed: the shape must be positive, and its last dimension and group_size "
            f"multiples of 8, not {shape} and {config.group_size}."
        )
    if scheme.element == E4M3:
        scheme = Scheme(_E4M3_TO_480, scheme.block)
    packed = Layout(scheme, matrix_shape(shape), config.source_dtype).as_matrix(data.detach())
    if not ((packed.scales >= 0) & packed.scales.isfinite()).all():
        raise ValueError(
            "from_deepspeed: some multipliers are negative or not finite, so the data is damaged "
            f"or was not packed with q_bits={config.q_bits} and group_size={config.group_size}."
        )
    if scheme.element == E5M2:
        packed = _halved_in_twelve_bits(packed)
    parts = [
        part.clone(memory_format=torch.contiguous_format) for part in (packed.codes, packed.scales)
    ]
    return assemble(packed.scheme._spec, shape, config.source_dtype, False, parts)
