"""Chooses the matmul's kernel and tiles."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._formats import E8M0, FloatFormat
from ..._packed import PackedMatrix
from ..._scheme import Scheme, parse_scheme
from ..structs import DTYPE_IDS, describe_scheme
from . import driver
from .codec import dequantize
from .launch import (
    LINEAR_FEW,
    LINEAR_FP32,
    LINEAR_MANY,
    WARPS,
    Config,
    Gpu,
    Launch,
    Scaling,
    ceil_div,
    is_aligned,
)

# As in device/matmul/warp_matmul.cuh.
_RUN, _STEP, _TILE_ROWS, _TILE_TOKENS = 32, 128, 16, 8
_MAX_FP32_TOKENS = 16
# Elements of the weight that are dequantized at once where torch's matmul is used.
PIECE = 1 << 23
_SIGNIFICANT_BITS = {torch.bfloat16: 8, torch.float16: 11}


def linear(x: Tensor, packed: PackedMatrix, bias: Tensor | None, out: Tensor) -> None:
    scheme, cols, codes, scales, global_scale = packed
    rows, tokens, device = packed.rows, x.numel() // cols, x.device
    aligned = is_aligned(cols, codes) and scales.data_ptr() % 2 == 0
    launch = _plan(driver.gpu_of(device), scheme._spec, x.dtype, aligned, tokens, rows, cols)
    if launch is None:
        return _linear_in_pieces(x.view(tokens, cols), packed, bias, out.view(tokens, rows))
    if launch.kernel != LINEAR_FP32 and cols % _RUN:
        x = F.pad(x.view(tokens, cols), (0, -cols % _RUN))
    elif x.data_ptr() % 16:
        x = x.clone()
    numbers = tokens, rows, cols, 0 if bias is None else DTYPE_IDS[bias.dtype]
    driver.run(launch, device, x, codes, scales, global_scale, bias, out, *numbers)


def _linear_in_pieces(x: Tensor, packed: PackedMatrix, bias: Tensor | None, out: Tensor) -> None:
    wide, step = x.float(), max(PIECE // packed.cols, 1)
    for start in range(0, packed.rows, step):
        rows = slice(start, min(start + step, packed.rows))
        weight = wide.new_empty(rows.stop - start, packed.cols)
        dequantize(packed.slice_rows(start, rows.stop), weight)
        with torch.autocast(x.device.type, enabled=False):
            out[:, rows] = F.linear(wide, weight, None if bias is None else bias[rows].float())


def holds_scaled_weights(operand: torch.dtype, scheme: Scheme) -> bool:
    """Whether every element times every block scale is exact in this 16-bit dtype."""
    element, scale = scheme.element, scheme.scale
    if not isinstance(scale, FloatFormat):
        return False
    if scale == E8M0:
        return operand == torch.bfloat16
    info = torch.finfo(operand)
    return (
        element.mantissa_bits + scale.mantissa_bits + 2 <= _SIGNIFICANT_BITS[operand]
        and element.max * scale.max <= info.max
        and element.min_subnormal * scale.min_subnormal >= info.smallest_normal * info.eps
    )


def _exact_operand(
    scheme: Scheme, dtype: torch.dtype, cols: int
) -> tuple[torch.dtype, Scaling] | None:
    """How tensor cores can take this matmul with no weight and no input rounded, if they can."""
    width = scheme._sides[1]
    for operand in () if dtype == torch.float32 else (dtype, torch.bfloat16):
        if scheme.element.mantissa_bits >= _SIGNIFICANT_BITS[operand]:
            continue
        if width >= cols:
            return operand, Scaling.EACH_ROW
        if width % (_RUN // 2) == 0 and holds_scaled_weights(operand, scheme):
            return operand, Scaling.OPERAND
        if width % _STEP == 0:
            return operand, Scaling.EACH_STEP
    return None


@functools.lru_cache(maxsize=4096)
def _plan(
    gpu: Gpu, spec: str, dtype: torch.dtype, aligned: bool, tokens: int, rows: int, cols: int
) -> Launch | None:
    """The kernel to launch, or None where torch's fp32 matmul is the better choice."""
    scheme, config = parse_scheme(spec), Config(describe_scheme(spec), gpu.arch, dtype, aligned)
    if exact := _exact_operand(scheme, dtype, cols):
        config = config._replace(operand=exact[0], scaling=exact[1])
        many = _plan_many(gpu, config, scheme._bits, tokens, rows)
        return many or _plan_few(gpu, config, scheme._bits, tokens, rows)
    if tokens > _MAX_FP32_TOKENS:
        return None
    held = 1 if tokens == 1 else 4
    grid = ceil_div(rows, 4 * WARPS) * ceil_div(tokens, held)
    return Launch(LINEAR_FP32, config._replace(token_tiles=held), grid)


def _plan_many(gpu: Gpu, config: Config, bits: int, tokens: int, rows: int) -> Launch | None:
    """The kernel for many tokens, or None if its large tiles would leave half of the GPU idle."""
    # These are the largest tiles that spill no registers. Scaling each step takes a second set of
    # accumulators, an input that is split in two takes a second set of operands, and 6-bit codes
    # straddle words.
    row_tiles = 2 if bits <= 8 and config.aligned else 1
    choices = (12, 8) if config.dtype == config.operand and bits != 6 else (8,)
    launches = []
    for token_tiles in (6,) if config.scaling == Scaling.EACH_STEP else choices:
        block_tokens = token_tiles * _TILE_TOKENS
        grid = ceil_div(rows, WARPS * row_tiles * _TILE_ROWS) * ceil_div(tokens, block_tokens)
        if tokens > 4 * _TILE_TOKENS and 2 * grid >= gpu.multiprocessors:
            tiled = config._replace(row_tiles=row_tiles, token_tiles=token_tiles)
            launches.append(Launch(LINEAR_MANY, tiled, grid, 2 * block_tokens * _STEP * 2))

    def duration(launch: Launch) -> int:
        # Expanding a step's weights takes about as many instructions as four tiles of tokens.
        return ceil_div(launch.grid, gpu.multiprocessors) * (launch.config.token_tiles + 4)

    return min(launches, key=duration, default=None)


def _plan_few(gpu: Gpu, config: Config, bits: int, tokens: int, rows: int) -> Launch:
    """More rows to a thread block mean fewer reads of the input, until multiprocessors idle."""
    token_tiles = next(n for n in (1, 2, 4) if tokens <= n * _TILE_TOKENS or n == 4)
    block_tokens = token_tiles * _TILE_TOKENS
    most = min(16 // bits, 2 * token_tiles, 8 // token_tiles) if config.aligned else 1
    for row_tiles in 4, 2, 1:
        grid = ceil_div(rows, row_tiles * _TILE_ROWS) * ceil_div(tokens, block_tokens)
        if row_tiles <= most and grid >= 0.9 * gpu.multiprocessors:
            break
    tiled = config._replace(row_tiles=row_tiles, token_tiles=token_tiles)
    return Launch(LINEAR_FEW, tiled, grid, WARPS * block_tokens * (row_tiles * _TILE_ROWS + 4) * 4)
