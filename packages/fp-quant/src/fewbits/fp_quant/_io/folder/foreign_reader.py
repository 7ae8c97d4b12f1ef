"""Reads the weights of compressed-tensors and of DeepSeek's block FP8, as they are stored."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fewbits.kernels import E2M1, E4M3, E8M0, PackedMatrix, Scheme

from ..._tensor.quantized import QuantizedTensor, wrap
from ..._tensor.rows import join_rows, multipliers

COMPRESSED_TENSORS = "compressed-tensors"
# Each expert of a stack is checked on its own, however few bytes it has.
MAX_EXPERTS = 4096
Block = tuple[int | None, int | None]

_SCALE_FORMATS = {torch.uint8: E8M0, torch.float8_e4m3fn: E4M3}
_SCALES = "_scale", "_scale_inv"
_PARTS = "", "_packed", *_SCALES, "_global_scale", "_zero_point", "_shape", "_g_idx"
# Activations and the key-value cache are never quantized here, so these have no use.
_ACTIVATION_ENTRIES = {
    f"{side}_{kind}"
    for side in ("input", "output", "activation", "q", "k", "v")
    for kind in ("scale", "global_scale", "zero_point")
}


def _block_of(weights: Any) -> Block:
    match weights:
        case {"symmetric": False}:
            pass
        case {"type": "float", "num_bits": 4 | 8, "block_structure": [int(rows), int(cols)]}:
            return rows, cols
        case {"type": "float", "num_bits": 4 | 8, "strategy": "channel"}:
            return 1, None
        case {"type": "float", "num_bits": 4 | 8, "group_size": int(size)} if size > 0:
            return 1, size
        case {"type": "float", "num_bits": 4 | 8, "strategy": "tensor"}:
            return None, None
    raise ValueError(f"only symmetric FP4 and FP8 weights can be read, and it has {weights!r:.200}")


def block_shapes(config: dict[str, Any]) -> list[Block]:
    """The block shapes that a quantization config declares. Raises for what we cannot run."""
    match config:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(cols)]}:
            return [(rows, cols), (None, None)]
        case {"quant_method": "fp8"}:
            return [(None, None)]
        case {"transform_config": transforms} if transforms:
            raise ValueError("its weights need a transform_config, which is not supported")
        case {"sparsity_config": {"format": kind}} if kind != "dense":
            raise ValueError(f"its weights are stored as {kind!r}, which is not supported")
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            weights = [g.get("weights") if isinstance(g, dict) else g for g in groups.values()]
            return list(dict.fromkeys(_block_of(each) for each in weights if each is not None))
    raise ValueError(
        f"it is quantized with {config.get('quant_method')!r}. Only fewbits, compressed-tensors "
        "and fp8 checkpoints can be read"
    )


def group_entries(entries: Collection[str]) -> dict[str, list[str]]:
    """Each tensor's name, with the entries that store it."""
    groups: dict[str, list[str]] = {}
    for entry in entries:
        for name in (entry.removesuffix(suffix) for suffix in _SCALES if entry.endswith(suffix)):
            if name in entries or name + "_packed" in entries:
                groups[name] = [name + part for part in _PARTS if name + part in entries]
    taken = {entry for group in groups.values() for entry in group}
    return groups | {
        entry: [entry]
        for entry in entries
        if entry not in taken and entry.rpartition(".")[2] not in _ACTIVATION_ENTRIES
    }


def _fitting_scheme(
    name: str, schemes: list[Scheme], rows: int, cols: int, scales: Tensor
) -> Scheme:
    shape = tuple(scales.shape) if scales.ndim == 2 else (scales.numel(), 1)
    fitting = [scheme for scheme in schemes if scheme.scales_shape(rows, cols) == shape]
    if len({(min(s._sides[0], rows), min(s._sides[1], cols)) for s in fitting}) != 1:
        raise ValueError(
            f"the {tuple(scales.shape)} scales of {name!r}, which is {rows}x{cols}, do not fit "
            "exactly one of the block shapes in config.json"
        )
    return fitting[0]


def _check_numbers(name: str, packed: PackedMatrix) -> None:
    scales, divisor = multipliers(packed.scales, packed.scheme, None), packed.global_scale
    finite = bool(scales.isfinite().all()) and (divisor is None or 0 < divisor < torch.inf)
    if not finite or (packed.scheme.element == E4M3 and ((packed.codes | 0x80) == 0xFF).any()):
        raise ValueError(f"{name!r} holds NaN or infinite values")


def assemble(
    name: str, entries: dict[str, Tensor], blocks: list[Block], dtype: torch.dtype
) -> QuantizedTensor:
    parts = {entry.removeprefix(name): tensor for entry, tensor in entries.items()}
    if "_g_idx" in parts or ("_zero_point" in parts and parts["_zero_point"].float().any()):
        raise ValueError(f"{name!r} has zero points or reordered groups, which are not supported")
    is_fp4 = "_packed" in parts
    codes = parts["_packed" if is_fp4 else ""]
    if codes.dtype != (torch.uint8 if is_fp4 else torch.float8_e4m3fn) or codes.ndim not in (2, 3):
        raise ValueError(f"{name!r} is {codes.ndim}-D {codes.dtype}, not an FP4 or E4M3 matrix")
    if not codes.numel() or codes.shape[:-2].numel() > MAX_EXPERTS:
        raise ValueError(
            f"{name!r} has shape {tuple(codes.shape)}, but needs an element and at most "
            f"{MAX_EXPERTS} experts"
        )
    scales = parts["_scale" if "_scale" in parts else "_scale_inv"]
    scale, divisor = _SCALE_FORMATS.get(scales.dtype) or torch.float32, parts.get("_global_scale")
    for part in scales if scale is torch.float32 else None, divisor:
        if part is not None and not part.is_floating_point():
            raise ValueError(f"{name!r} has a scale of {part.dtype}, which is no known format")
    if (0 if divisor is None else divisor.numel()) != (scale == E4M3):
        raise ValueError(f"{name!r} needs one global scale with E4M3 scales, and none otherwise")
    scales = scales.float() if scale is torch.float32 else scales.view(torch.uint8)
    divisor = None if divisor is None else divisor.float().reshape(())
    schemes = [Scheme(E2M1 if is_fp4 else E4M3, block, scale) for block in blocks]
    rows, cols = codes.shape[-2], codes.shape[-1] * (2 if is_fp4 else 1)
    if codes.ndim == 3 and scales.shape[:1] != codes.shape[:1]:
        raise ValueError(f"{name!r} does not have scales for each of its experts")
    matrices = []
    for one, its in zip(codes, scales, strict=True) if codes.ndim == 3 else [(codes, scales)]:
        scheme = _fitting_scheme(name, schemes, rows, cols, its)
        its = its.reshape(scheme.scales_shape(rows, cols))
        matrices.append(PackedMatrix(scheme, cols, one.view(torch.uint8), its, divisor))
        _check_numbers(name, matrices[-1])
    return wrap(join_rows(matrices), (*codes.shape[:-1], cols), dtype)
