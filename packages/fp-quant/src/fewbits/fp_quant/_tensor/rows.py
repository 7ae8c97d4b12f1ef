"""The rows of packed matrices: their scales, and joining and reordering them exactly."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fewbits.kernels import FloatFormat, PackedMatrix, Scheme, decode

# Kernels take the rows of each global scale by themselves, which is slow if they are fewer.
_SHORTEST_RUN = 8


def multipliers(scales: Tensor, scheme: Scheme, divisor: Tensor | None) -> Tensor:
    """What stored scales multiply their elements by."""
    values = decode(scales, scheme.scale) if isinstance(scheme.scale, FloatFormat) else scales
    return values if divisor is None else values / divisor


def scales_by_row(packed: PackedMatrix) -> Tensor:
    rows = torch.arange(packed.rows, device=packed.scales.device)
    return packed.scales[rows // (packed.scheme.block[0] or packed.rows)]


def _run_length(part: PackedMatrix) -> int:
    return part.rows if part.global_scale is None else part.rows // (part.global_scale.numel() or 1)


def _global_scales(part: PackedMatrix, run: int) -> Tensor:
    """One for each ``run`` rows."""
    assert part.global_scale is not None
    return part.global_scale.reshape(-1).repeat_interleave(_run_length(part) // run)


def with_a_scale_for_each_row(part: PackedMatrix, as_fp32: bool = False) -> PackedMatrix:
    scheme, cols, codes, _, global_scale = part
    scales, scale, width = scales_by_row(part), scheme.scale, scheme.block[1]
    if as_fp32:
        if global_scale is not None and global_scale.ndim and part.rows:
            global_scale = _global_scales(part, 1)
        divisor = None if global_scale is None else global_scale.view(-1, 1)
        scales = multipliers(scales, scheme, divisor)
        scale, global_scale = torch.float32, None
    return PackedMatrix(
        Scheme(scheme.element, (1, width), scale), cols, codes, scales, global_scale
    )


def with_shared_scales(part: PackedMatrix, scheme: Scheme, rows: int) -> PackedMatrix:
    """Back to the scheme's taller blocks, if the first ``rows`` rows agree within each block."""
    if part.scheme == scheme or part.scheme.scale != scheme.scale:
        return part
    scales = part.scales[:: scheme.block[0] or part.rows].contiguous()
    shared = part._replace(scheme=scheme, scales=scales)
    return shared if torch.equal(scales_by_row(shared)[:rows], part.scales[:rows]) else part


def _all_equal(tensors: list[Tensor | None]) -> bool:
    first, *others = tensors
    return first is None or all(t is not None and torch.equal(first, t) for t in others)


def join_rows(parts: Sequence[PackedMatrix]) -> PackedMatrix:
    """One matrix with the rows of all, each with exactly its old values.

    The scheme stays if it can hold them. Otherwise each row gets its own scales. Global scales that
    differ become a vector, or are folded into fp32 scales if they change every few rows.
    """
    if len({(part.scheme.element, part.scheme.block[1], part.cols) for part in parts}) > 1:
        found = ", ".join(sorted({f"{part.scheme} with {part.cols} columns" for part in parts}))
        raise ValueError(f"rows cannot be joined across {found}")
    first, height = parts[0], parts[0].scheme.block[0]
    same_kind = len({part.scheme.scale for part in parts}) == 1
    global_scale = first.global_scale
    is_common = _all_equal([part.global_scale for part in parts])
    if same_kind and global_scale is not None and (global_scale.ndim or not is_common):
        run = math.gcd(*map(_run_length, parts))
        global_scale = torch.cat([_global_scales(part, run) for part in parts])
        same_kind = run >= _SHORTEST_RUN or len(parts) == 1
    same_scheme = same_kind and len({part.scheme for part in parts}) == 1
    codes = torch.cat([part.codes for part in parts])
    if same_scheme and height is None and _all_equal([part.scales for part in parts]):
        return first._replace(codes=codes, global_scale=global_scale)
    if not (same_scheme and height and all(part.rows % height == 0 for part in parts[:-1])):
        parts = [with_a_scale_for_each_row(part, not same_kind) for part in parts]
    scales = torch.cat([part.scales for part in parts])
    return PackedMatrix(
        parts[0].scheme, first.cols, codes, scales, global_scale if same_kind else None
    )


def take_rows(parts: Sequence[PackedMatrix], rows: Tensor) -> PackedMatrix:
    """The given rows, which are numbered through all the parts in turn."""
    starts = torch.tensor([0, *itertools.accumulate(part.rows for part in parts)])
    owners = torch.searchsorted(starts, rows.contiguous(), right=True) - 1
    breaks = ((rows.diff() != 1) | (owners.diff() != 0)).nonzero().flatten() + 1
    runs = []
    for begin, end in itertools.pairwise([0, *breaks.tolist(), len(rows)]):
        owner = int(owners[begin])
        start = int(rows[begin] - starts[owner])
        runs.append(parts[owner].slice_rows(start, start + end - begin))
    return join_rows(runs)
