"""gpt-oss's MXFP4 experts."""

from __future__ import annotations

from typing import ClassVar

from fewbits.kernels import E2M1

from .base import Layout, Parts, Settings
from .packing import Recipe

_BLOCK = 32


class GptOss(Layout):
    METHOD = "mxfp4"
    ENTRIES: ClassVar = {"codes": ("{name}_blocks",), "scales": ("{name}_scales",)}

    def parse(self, settings: Settings) -> list[Recipe]:
        return [Recipe(E2M1, (1, _BLOCK))]

    def arrange(self, name: str, parts: Parts) -> bool:
        if (codes := parts["codes"]).ndim != 4 or codes.shape[-1] != _BLOCK // 2:
            raise ValueError(
                f"{name + '_blocks'!r} has shape {tuple(codes.shape)}, not (experts, outputs, "
                f"blocks, {_BLOCK // 2})"
            )
        parts["codes"] = codes.flatten(-2)
        return True
