"""The rows of packed matrices: their scales, and joining and reordering them exactly."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fewbits.kernels import FloatFormat, PackedMatrix, Scheme, decode


def multipliers(scales: Tensor, scheme: Scheme, divisor: Tensor | None) -> Tensor:
    """What stored scales multiply their elements by."""
    values = decode(scales, scheme.scale) if isinstance(scheme.scale, FloatFormat) else scales
    return values if divisor is None else values / divisor


def scales_by_row(packed: PackedMatrix) -> Tensor:
    rows = torch.arange(packed.rows, device=packed.scales.device)
    return packed.scales[rows // (packed.scheme.block[0] or packed.rows)]


def with_a_scale_for_each_row(part: PackedMatrix, as_fp32: bool = False) -> PackedMatrix:
    scheme, cols, codes, _, global_scale = part
    scales, scale, width = scales_by_row(part), scheme.scale, scheme.block[1]
    if as_fp32:
        scales = multipliers(scales, scheme, global_scale)
        scale, global_scale = torch.float32, None
    return PackedMatrix(
        Scheme(scheme.element, (1, width), scale), cols, codes, scales, global_scale
    )


def with_shared_scales(part: PackedMatrix, scheme: Scheme, rows: int) -> PackedMatrix:
    """Back to the scheme's taller blocks, if the first ``rows`` rows agree within each block."""
    if part.scheme == scheme:
        return part
    scales = part.scales[:: scheme.block[0] or part.rows].contiguous()
    shared = part._replace(scheme=scheme, scales=scales)
    return shared if torch.equal(scales_by_row(shared)[:rows], part.scales[:rows]) else part


def _all_equal(tensors: list[Tensor | None]) -> bool:
    first, *others = tensors
    return first is None or all(t is not None and torch.equal(first, t) for t in others)


def join_rows(parts: Sequence[PackedMatrix]) -> PackedMatrix:
    """One matrix with the rows of all, each with exactly its old values.

    The scheme stays if it can hold them. Otherwise each row gets its own scales, and those become
    fp32 if the parts' global scales differ.
    """
    if len({(part.scheme.element, part.scheme.block[1], part.cols) for part in parts}) > 1:
        found = ", ".join(sorted({f"{part.scheme} with {part.cols} columns" for part in parts}))
        raise ValueError(f"rows cannot be joined across {found}")
    first, height = parts[0], parts[0].scheme.block[0]
    same_kind = len({part.scheme.scale for part in parts}) == 1
    same_kind = same_kind and _all_equal([part.global_scale for part in parts])
    same_scheme = same_kind and len({part.scheme for part in parts}) == 1
    codes = torch.cat([part.codes for part in parts])
    if same_scheme and height is None and _all_equal([part.scales for part in parts]):
        return first._replace(codes=codes)
    if not (same_scheme and height and all(part.rows % height == 0 for part in parts[:-1])):
        parts = [with_a_scale_for_each_row(part, not same_kind) for part in parts]
    return parts[0]._replace(codes=codes, scales=torch.cat([part.scales for part in parts]))


def take_rows(parts: Sequence[PackedMatrix], rows: Tensor) -> PackedMatrix:
    """The given rows, which are numbered through all the parts in turn."""
    starts = torch.tensor([0, *itertools.accumulate(part.rows for part in parts)])
    owners = torch.searchsorted(starts, rows, right=True) - 1
    breaks = ((rows.diff() != 1) | (owners.diff() != 0)).nonzero().flatten() + 1
    runs = []
    for begin, end in itertools.pairwise([0, *breaks.tolist(), len(rows)]):
        owner = int(owners[begin])
        start = int(rows[begin] - starts[owner])
        runs.append(parts[owner].slice_rows(start, start + end - begin))
    return join_rows(runs)
