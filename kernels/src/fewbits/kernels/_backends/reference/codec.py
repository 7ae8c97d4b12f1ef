"""Single values and bit streams in plain PyTorch: the specification of the formats."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._formats import FloatFormat
from .streams import unit_interval

# Four codes are whole bytes at every width, and fit an int64.
_QUAD = 4


def power_of_two(exponent: Tensor) -> Tensor:
    """Exact on every device, which ``exp2`` and ``ldexp`` are not."""
    return ((exponent + 127) << 23).view(torch.float32)


def _exponent(clamped: Tensor, fmt: FloatFormat) -> Tensor:
    return (clamped.clamp(min=fmt.min_normal).view(torch.int32) >> 23) - 127


def round_magnitude(magnitude: Tensor, fmt: FloatFormat) -> tuple[Tensor, Tensor]:
    """The nearest value and its int32 code; ties go to the even code, and large values saturate."""
    clamped = magnitude.clamp(max=fmt.max)
    exponent = _exponent(clamped, fmt)
    step = power_of_two(exponent - fmt.mantissa_bits)
    steps = torch.round(clamped / step)
    return steps * step, ((exponent + fmt.bias - 1) << fmt.mantissa_bits) + steps.int()


def magnitude_code(magnitude: Tensor, fmt: FloatFormat, noise: Tensor | None) -> Tensor:
    """With noise, it moves to the other neighbour with the probability that removes the bias."""
    nearest, code = round_magnitude(magnitude, fmt)
    if noise is None:
        return code
    clamped = magnitude.clamp(max=fmt.max)
    miss = clamped - nearest
    reach = unit_interval(noise) * power_of_two(_exponent(clamped, fmt) - fmt.mantissa_bits)
    return code + (miss > reach).int() - (-miss > reach).int()


def with_sign(code: Tensor, x: Tensor, fmt: FloatFormat) -> Tensor:
    return code | (torch.signbit(x).int() << (fmt.bits - 1))


def encode(x: Tensor, fmt: FloatFormat, noise: Tensor | None) -> Tensor:
    """int32 codes for fp32 values."""
    if fmt.signed:
        code = magnitude_code(x.abs().nan_to_num(0.0), fmt, noise)
        return with_sign(code.masked_fill(x.isnan(), fmt._magnitude_mask), x, fmt)
    bits = x.clamp(max=fmt.max).view(torch.int32)
    below, rest = bits >> 23, bits & 0x7FFFFF
    midpoint = torch.where(below == 0, 0x600000, 0x400000)  # code 0 is subnormal in fp32
    code = below + ((rest > midpoint) | ((rest == midpoint) & (below % 2 == 1)))
    if noise is not None:
        code = (bits + torch.where(below == 0, noise >> 10, noise >> 9)) >> 23
    return code.masked_fill(~(x > 0), fmt._magnitude_mask)


def decode(codes: Tensor, fmt: FloatFormat) -> Tensor:
    """fp32 values for int32 codes."""
    magnitude = codes & fmt._magnitude_mask
    if fmt.signed:
        exponent = (magnitude >> fmt.mantissa_bits).clamp(min=1)
        steps = magnitude - ((exponent - 1) << fmt.mantissa_bits)
        value = steps * power_of_two(exponent - fmt.bias - fmt.mantissa_bits)
    else:
        value = power_of_two(magnitude - fmt.bias).masked_fill(magnitude == 0, fmt.min_normal)
    value = value.masked_fill(magnitude > fmt._max_code, torch.nan)
    if fmt.specials == "ieee":
        value = value.masked_fill(magnitude == fmt._max_code + 1, torch.inf)
    return torch.where(codes == magnitude, value, -value)


def _regroup(fields: Tensor, bits: int, group: int, new_bits: int, length: int) -> Tensor:
    """Cuts each row's little-endian bit stream into ``length`` fields of another width."""
    padded: Tensor = F.pad(fields.long(), (0, -fields.shape[1] % group)).unflatten(1, (-1, group))
    words = (padded << torch.arange(0, group * bits, bits, device=fields.device)).sum(-1, True)
    shifts = torch.arange(0, group * bits, new_bits, device=fields.device)
    return ((words >> shifts) & ((1 << new_bits) - 1)).flatten(1)[:, :length]


def pack(codes: Tensor, bits: int) -> Tensor:
    if bits != 8:
        codes = _regroup(codes, bits, _QUAD, 8, (codes.shape[1] * bits + 7) // 8)
    return codes.to(torch.uint8)


def unpack(packed: Tensor, bits: int, cols: int) -> Tensor:
    return (packed if bits == 8 else _regroup(packed, 8, _QUAD * bits // 8, bits, cols)).int()
