"""Encoding, block quantization and the fused linear layer in plain PyTorch."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._formats import E8M0, FloatFormat
from ..._packed import PackedMatrix
from ..._scheme import Scheme
from ..draw import Draw
from ..training_args import WHOLE
from . import codec
from .streams import PIECE, words

_SMALLEST_NORMAL, _INFINITY, _QUIET_NAN = 1 << 23, 0x7F800000, 0x7FC00000
# Just below the largest fp32 number, so that element * scale cannot round up to infinity.
LARGEST_AMAX = 2.0**128 - 2.0**108
# Errors are summed as integers, so that the order of the sum cannot change which scale wins.
_ERROR_UNIT = 8192.0


def encode(x: Tensor, fmt: FloatFormat, out: Tensor, largest: Tensor, noise: Draw | None) -> None:
    for start in range(0, x.numel(), PIECE):
        piece, bits = x.view(-1)[start : start + PIECE], None
        if noise is not None:
            bits = words(noise, range(1), range(start, start + len(piece)), x.device)[0]
        out.view(-1)[start : start + PIECE] = codec.encode(piece.float(), fmt, bits)
        largest.copy_(torch.maximum(largest, piece.abs().max()))


def decode(codes: Tensor, fmt: FloatFormat, out: Tensor, largest: Tensor) -> None:
    for piece, target in zip(codes.view(-1).split(PIECE), out.view(-1).split(PIECE), strict=True):
        target.copy_(codec.decode(piece.int(), fmt))
        largest.copy_(torch.maximum(largest, piece.int().max()))


def _row_pieces(packed: PackedMatrix) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows, each with the row of scales that its rows use."""
    rows, step = packed.rows, max(PIECE // packed.cols, 1)
    for start in range(0, rows, step):
        index = torch.arange(start, min(start + step, rows), device=packed.codes.device)
        yield slice(start, start + step), index // packed.scheme._sides[0]


def blocked(rows: Tensor, width: int) -> Tensor:
    """fp32 [rows, blocks, block width], padded with zeros."""
    width = min(width, rows.shape[1])
    return F.pad(rows.float(), (0, -rows.shape[1] % width)).reshape(len(rows), -1, width)


def _multipliers(codes: Tensor, scheme: Scheme, global_scale: Tensor | None) -> Tensor:
    if not isinstance(scheme.scale, FloatFormat):
        return codes.view(torch.float32)
    values = codec.decode(codes.int(), scheme.scale)
    return values if global_scale is None else values / global_scale


def _scaled(magnitude: Tensor, scale: Tensor) -> Tensor:
    return (magnitude / scale).nan_to_num(0.0)


def global_scale_for(amax: Tensor, scheme: Scheme) -> Tensor:
    assert isinstance(scheme.scale, FloatFormat)
    span = amax.new_full((), scheme.element.max * scheme.scale.max)
    scale = (span / amax.clamp(max=LARGEST_AMAX)).clamp(max=2.0**126)
    return scale.masked_fill(amax == 0, 1.0).masked_fill(~amax.isfinite(), torch.nan)


def _absmax_codes(amax: Tensor, scheme: Scheme, global_scale: Tensor | None) -> Tensor:
    """The published rule of each kind of scale. A block that is not finite gets a NaN."""
    if scheme.scale == E8M0:
        codes = ((amax.view(torch.int32) >> 23) - scheme.element._max_exponent).clamp(min=0)
        return codes.masked_fill(~amax.isfinite(), E8M0._magnitude_mask)
    scale = amax.clamp(max=LARGEST_AMAX) / amax.new_full((), scheme.element.max)
    if not isinstance(scheme.scale, FloatFormat):
        codes = scale.view(torch.int32).clamp(min=_SMALLEST_NORMAL)
        return codes.masked_fill(~amax.isfinite(), _QUIET_NAN)
    assert global_scale is not None
    _, codes = codec.round_magnitude((scale * global_scale).nan_to_num(0.0), scheme.scale)
    return codes.clamp(min=1).masked_fill(global_scale.isnan(), scheme.scale._magnitude_mask)


def _block_errors(x: Tensor, out: PackedMatrix, scale: Tensor, unit: Tensor) -> Tensor:
    errors = torch.zeros_like(scale, dtype=torch.int64)
    for rows, index in _row_pieces(out):
        scaled = _scaled(blocked(x[rows], out.scheme._sides[1]).abs(), scale[index, :, None])
        miss = (scaled - codec.round_magnitude(scaled, out.scheme.element)[0]) * unit[
            index, :, None
        ]
        squares = (miss * miss).nan_to_num(0.0).clamp(max=_ERROR_UNIT**2)
        errors.index_add_(0, index, squares.long().sum(-1))
    return errors


def _search(x: Tensor, out: PackedMatrix, amax: Tensor, first: Tensor) -> Tensor:
    scheme = out.scheme
    if isinstance(scheme.scale, FloatFormat):
        lowest, highest = int(scheme.scale.signed), scheme.scale._max_code
    else:
        lowest, highest = _SMALLEST_NORMAL, _INFINITY - 1
    first_scale = _multipliers(first, scheme, out.global_scale)
    unit = amax.new_full((), _ERROR_UNIT) / amax.new_full((), scheme.element.max)
    best, least = first, _block_errors(x, out, first_scale, unit.expand_as(amax))
    for step in scheme._search_steps:
        codes = first + step
        scale = _multipliers(codes.clamp(lowest, highest), scheme, out.global_scale)
        errors = _block_errors(x, out, scale, scale / first_scale * unit)
        top = codec.round_magnitude(_scaled(amax, scale), scheme.element)[0] * scale
        allowed = (codes >= lowest) & (codes <= highest) & (top <= torch.finfo(x.dtype).max)
        better = allowed & first_scale.isfinite() & (errors < least)
        best, least = torch.where(better, codes, best), torch.where(better, errors, least)
    return best


def quantize(
    x: Tensor, search: bool, out: PackedMatrix, largest: Tensor, noise: Draw | None
) -> None:
    scheme = out.scheme
    # As integers, magnitudes order with infinity and NaN on top.
    bits = torch.zeros_like(out.scales, dtype=torch.int32)
    for rows, index in _row_pieces(out):
        tops = (blocked(x[rows], scheme._sides[1]).view(torch.int32) & 0x7FFFFFFF).amax(-1)
        bits.scatter_reduce_(0, index[:, None].expand_as(tops), tops, "amax")
    amax = bits.view(torch.float32)
    largest.copy_(torch.maximum(largest, amax.max()))
    if out.global_scale is not None:
        out.global_scale.copy_(global_scale_for(largest, scheme))
    elif scheme.block == WHOLE:
        amax = largest.view(1, 1)
    scale_codes = _absmax_codes(amax, scheme, out.global_scale)
    if search:
        scale_codes = _search(x, out, amax, scale_codes)
    out.scales.copy_(
        scale_codes.view(torch.float32) if scheme.scale is torch.float32 else scale_codes
    )
    for rows, index in _row_pieces(out):
        blocks = blocked(x[rows], scheme._sides[1])
        scale = _multipliers(scale_codes[index, :, None], scheme, out.global_scale)
        scaled, noise_bits = _scaled(blocks.abs(), scale).flatten(1)[:, : out.cols], None
        if noise is not None:
            noise_bits = words(noise, range(out.rows)[rows], range(out.cols), x.device)
        codes = codec.magnitude_code(scaled, scheme.element, noise_bits)
        codes = codec.with_sign(codes, blocks.flatten(1)[:, : out.cols], scheme.element)
        out.codes[rows] = codec.pack(codes, scheme.element.bits)


def _dequantized_pieces(packed: PackedMatrix) -> Iterator[tuple[slice, Tensor]]:
    scheme = packed.scheme
    for rows, index in _row_pieces(packed):
        codes = codec.unpack(packed.codes[rows], scheme.element.bits, packed.cols)
        scale = _multipliers(packed.scales[index, :, None], scheme, packed.global_scale)
        values = blocked(codec.decode(codes, scheme.element), scheme._sides[1]) * scale
        yield rows, values.flatten(1)[:, : packed.cols]


def dequantize(packed: PackedMatrix, out: Tensor) -> None:
    for rows, values in _dequantized_pieces(packed):
        out[rows] = values


def matmul_dtype(device: torch.device) -> torch.dtype:
    """fp32, unless torch would round its operands to TF32 or bf16 on this device; then fp64.

    The setting belongs to the whole process, so changing it here would reach other threads.
    """
    library = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device.type)
    if library is None:
        return torch.float32
    if hasattr(torch.backends, "fp32_precision"):  # from torch 2.9
        lowered = library.matmul.fp32_precision not in ("none", "ieee")
    else:
        lowered = torch.get_float32_matmul_precision() != "highest"
        lowered |= device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32
    return torch.float64 if lowered else torch.float32


def linear(x: Tensor, packed: PackedMatrix, bias: Tensor | None, out: Tensor) -> None:
    dtype = matmul_dtype(x.device)
    wide, flat = x.view(-1, packed.cols).to(dtype), out.view(-1, packed.rows)
    with torch.autocast(x.device.type, enabled=False):
        for rows, weight in _dequantized_pieces(packed):
            addend = None if bias is None else bias[rows].to(dtype)
            flat[:, rows] = F.linear(wide, weight.to(dtype), addend)
