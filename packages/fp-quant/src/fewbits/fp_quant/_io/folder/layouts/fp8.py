"""DeepSeek's FP8, which Qwen, Mistral and others use too, and DeepSeek-V4's FP4 experts."""

from __future__ import annotations

from typing import ClassVar

from fewbits.kernels import E2M1, E4M3

from .base import Layout, Settings
from .packing import Block, Recipe, dynamic_fp8


def fp8_recipes(settings: Settings) -> list[Recipe]:
    blocks: list[Block] = [(None, None)]
    match settings.get("weight_block_size"):
        case [int(rows), int(cols)] if min(rows, cols) > 0:
            blocks.insert(0, (rows, cols))
        case None if settings.get("quant_method") == "mxfp8":
            blocks.insert(0, (1, 32))
        case None:
            blocks.append((1, None))
        case other:
            raise ValueError(f"its weight_block_size is {other!r:.80}, not two positive integers")
    powers_of_two = settings.get("scale_fmt") == "ue8m0" or settings.get("quant_method") == "mxfp8"
    rounding: tuple[str | None, bool]
    match str(settings.get("activation_scheme", "dynamic")).lower():
        case "dynamic":
            rounding = dynamic_fp8(blocks[0][1], powers_of_two), False
        case "static":
            rounding = "fp8", True
        case "none":
            rounding = None, False
        case other:
            raise ValueError(f"its activation_scheme is {other!r:.80}, not 'dynamic' or 'static'")
    # DeepSeek-V4 declares its FP4 experts elsewhere, if at all.
    return [*(Recipe(E4M3, block, *rounding) for block in blocks), Recipe(E2M1, (1, 32), *rounding)]


class Fp8(Layout):
    METHOD = "fp8"
    ENTRIES: ClassVar = {
        "codes": ("{name}",),
        # "scale_inv" multiplies too.
        "scales": ("{name}_scale_inv", "{name}_scale", "{layer}scale", "{layer}qscale_weight"),
        "input_multiplier": ("{layer}input_scale", "{layer}activation_scale"),
    }

    def parse(self, settings: Settings) -> list[Recipe]:
        if settings.get("activation_scale_ub") is not None:
            self.note("bound", "The checkpoint's activation_scale_ub is not applied.")
        return fp8_recipes(settings)
