"""The layout in which Blackwell's tensor cores read one-byte block scales."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor


def swizzled(scales: Tensor) -> Tensor:
    """Flat tiles of 128 rows by 4 scale codes, padded with zeros. Rows 32 apart are neighbours."""
    rows, cols = scales.shape
    if rows % 128 or cols % 4:
        scales = F.pad(scales, (0, -cols % 4, 0, -rows % 128))
    return scales.view(-1, 4, 32, scales.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()
