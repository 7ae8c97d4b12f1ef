"""How Blackwell's tensor cores are given codes with one-byte block scales."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def swizzled(scales: Tensor) -> Tensor:
    """Flat tiles of 128 rows by 4 scale codes, padded with zeros. Rows 32 apart are neighbours."""
    rows, cols = scales.shape
    if rows % 128 or cols % 4:
        scales = F.pad(scales, (0, -cols % 4, 0, -rows % 128))
    return scales.view(-1, 4, 32, scales.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def mxfp4_matmul(a: Tensor, b: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Only torch's newer scaled matmul has this kernel, and only for a result in bf16."""
    kind, swizzle = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4
    return F.scaled_mm(a, b, left, kind, right, kind, swizzle, swizzle, output_dtype=torch.bfloat16)
