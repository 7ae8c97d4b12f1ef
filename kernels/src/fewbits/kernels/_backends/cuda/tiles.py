"""Chooses the operands, the kernel and the tiles of a matmul that expands weights in registers."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import torch

from ..._formats import E8M0, FloatFormat
from ..._scheme import Scheme, parse_scheme
from ..structs import ACTIVATION_IDS, describe_scheme
from .launch import (
    LINEAR_FEW,
    LINEAR_FP32,
    LINEAR_MANY,
    LINEAR_TRANSPOSED,
    WARPS,
    Config,
    Gpu,
    Launch,
    Scaling,
    ceil_div,
)

# As in device/matmul/warp_matmul.cuh.
RUN, _STEP, _TILE_ROWS, _TILE_TOKENS = 32, 128, 16, 8
# As in linear_many.cu, whose stages hold a step of 16-bit values and a factor for each token.
_STAGE_TOKENS, _STAGED_BYTES = 128, 2 * _STEP + 4
_DEPTH, _WARP_COLS = 32, 64  # as in linear_transposed.cu
_MAX_COLS = 1 << 24
# With fewer steps for each split, writing and adding the partial sums costs more than it saves.
_LEAST_STEPS = 2
_SIGNIFICANT_BITS = {torch.bfloat16: 8, torch.float16: 11}


class Operands(NamedTuple):
    """How tensor cores take a matmul with no weight and no input rounded any further."""

    dtype: torch.dtype
    scaling: Scaling


class Problem(NamedTuple):
    """``dtype`` is that of the input as the kernel gets it, and ``rows`` those of one expert."""

    spec: str
    operands: Operands | None
    dtype: torch.dtype
    output: torch.dtype
    activations: str | None
    aligned: bool
    tokens: int
    rows: int
    cols: int
    num_experts: int = 0

    def tiles(self, size: int) -> int:
        """Enough tiles of tokens, however the tokens are shared among the experts."""
        if not self.num_experts:
            return ceil_div(self.tokens, size)
        return min(self.tokens // size + self.num_experts, self.tokens)


class Plan(NamedTuple):
    """With several ``splits``, the launch writes that many fp32 outputs, which must be added."""

    launch: Launch
    tile_tokens: int
    tiles: int
    splits: int = 1


def holds_scaled_weights(operand: torch.dtype, scheme: Scheme) -> bool:
    """Whether every element times every block scale is exact in this 16-bit dtype."""
    element, scale = scheme.element, scheme.scale
    if not isinstance(scale, FloatFormat):
        return False
    if scale == E8M0:
        return operand == torch.bfloat16 and element.mantissa_bits < _SIGNIFICANT_BITS[operand]
    info = torch.finfo(operand)
    return (
        element.mantissa_bits + scale.mantissa_bits + 2 <= _SIGNIFICANT_BITS[operand]
        and element.max * scale.max <= info.max
        and element.min_subnormal * scale.min_subnormal >= info.smallest_normal * info.eps
    )


@functools.lru_cache(maxsize=1024)
def exact_operands(
    spec: str, dtype: torch.dtype, cols: int, activations: str | None
) -> Operands | None:
    """None if only fp32 holds them."""
    scheme = parse_scheme(spec)
    if dtype == torch.float32 or activations == "int8" or cols > _MAX_COLS:
        return None
    if activations in ("mxfp4", "mxfp8"):
        dtype = torch.bfloat16
    elif activations is not None:  # either holds it, and the GPU can convert FP8 weights to fp16
        dtype = torch.float16 if scheme._bits == 8 else torch.bfloat16
    width = scheme._sides[1]
    for operand in dtype, torch.bfloat16:
        if scheme.element.mantissa_bits >= _SIGNIFICANT_BITS[operand]:
            continue
        if width >= cols:
            return Operands(operand, Scaling.EACH_ROW)
        if width % (RUN // 2) == 0 and holds_scaled_weights(operand, scheme):
            return Operands(operand, Scaling.OPERAND)
        if width % _STEP == 0:
            return Operands(operand, Scaling.EACH_STEP)
    return None


@functools.lru_cache(maxsize=4096)
def plan_for(gpu: Gpu, problem: Problem) -> Plan:
    config = Config(
        describe_scheme(problem.spec),
        gpu.arch,
        problem.dtype,
        problem.aligned,
        output=problem.output,
        grouped=problem.num_experts > 0,
    )
    # Some experts get more than their share, and a second tile would read the weights again.
    tokens = problem.tokens
    if problem.num_experts:
        tokens = min(ceil_div(3 * tokens, 2 * problem.num_experts), tokens)
    if problem.operands is None:
        held = 1 if tokens == 1 else 4
        grid = ceil_div(problem.rows, 4 * WARPS) * problem.tiles(held)
        launch = Launch(LINEAR_FP32, config._replace(token_tiles=held), grid)
        return Plan(launch, held, problem.tiles(held))
    # All other rounded inputs look like fp8 to the kernel: values, and a factor for each token.
    form = problem.activations if problem.activations in (None, "fp8-block") else "fp8"
    config = config._replace(
        operand=problem.operands.dtype,
        scaling=problem.operands.scaling,
        activations=ACTIVATION_IDS[form],
        steps_ahead=gpu.tuning.steps_ahead,
    )
    plan = _plan_few if tokens <= gpu.tuning.few_tokens else _plan_many
    return plan(gpu, problem, config, tokens)


def _scales_each_step(config: Config) -> bool:
    return config.scaling == Scaling.EACH_STEP or config.activations == ACTIVATION_IDS["fp8-block"]


def _plan_many(gpu: Gpu, problem: Problem, config: Config, tokens: int) -> Plan:
    # These are the largest tiles that spill no registers. Scaling each step takes a second set of
    # accumulators. One row tile needs twice the reads of shared memory for each product.
    row_tiles = 2 if parse_scheme(problem.spec)._bits <= 8 and config.aligned else 1
    choices = (
        [(row_tiles, 6), (1, 16)]
        if _scales_each_step(config)
        else [(row_tiles, 8), (row_tiles, 16)]
    )
    if tokens <= gpu.tuning.tile_tokens and not problem.num_experts:
        holding = [each for each in choices if each[1] * _TILE_TOKENS >= tokens]
        choices = holding[:1] or [(1, 32)]
    steps = ceil_div(problem.cols, _STEP)

    def option(row_tiles: int, token_tiles: int) -> tuple[int, Plan]:
        size = token_tiles * _TILE_TOKENS
        row_blocks = ceil_div(problem.rows, WARPS * row_tiles * _TILE_ROWS)
        busy = row_blocks * ceil_div(tokens, size) * (problem.num_experts or 1)
        splits = max(min(gpu.multiprocessors // busy, steps // _LEAST_STEPS), 1)
        splits = 1 if problem.num_experts else splits
        tiled = config._replace(row_tiles=row_tiles, token_tiles=token_tiles)
        tiled = tiled._replace(output=torch.float32) if splits > 1 else tiled
        tiles, shared_bytes = problem.tiles(size), 2 * min(size, _STAGE_TOKENS) * _STAGED_BYTES
        launch = Launch(LINEAR_MANY, tiled, row_blocks * splits * tiles, shared_bytes)
        # Expanding a step's weights takes about as many instructions as four tiles of tokens, and
        # reading a tile of tokens as long as its products with one row tile.
        step_cost = row_tiles * (token_tiles + 4) + token_tiles
        waves = ceil_div(busy * splits, gpu.multiprocessors)
        return waves * ceil_div(steps, splits) * step_cost, Plan(launch, size, tiles, splits)

    return min(itertools.starmap(option, choices), key=lambda each: each[0])[1]


def _plan_few(gpu: Gpu, problem: Problem, config: Config, tokens: int) -> Plan:
    """More rows to a thread block mean fewer reads of the input, until multiprocessors idle."""
    token_tiles = next(n for n in (1, 2, 4) if tokens <= n * _TILE_TOKENS or n == 4)
    size, bits = token_tiles * _TILE_TOKENS, parse_scheme(problem.spec)._bits
    tiles = problem.tiles(size)
    most = min(16 // bits, 2 * token_tiles, 8 // token_tiles) if config.aligned else 1
    if token_tiles == 4 and _scales_each_step(config):
        most = 1  # or the second set of accumulators would spill
    for row_tiles in 4, 2, 1:
        grid = ceil_div(problem.rows, row_tiles * _TILE_ROWS) * tiles
        if row_tiles <= most and grid >= 0.9 * gpu.multiprocessors:
            break
    tiled = config._replace(row_tiles=row_tiles, token_tiles=token_tiles)
    shared_bytes = WARPS * size * (row_tiles * _TILE_ROWS + 4) * 4
    return Plan(Launch(LINEAR_FEW, tiled, grid, shared_bytes), size, tiles)


def plan_transposed(gpu: Gpu, problem: Problem, parts: int) -> Plan:
    """For ``x @ weight`` of experts, each of which has ``parts`` global scales."""
    is_exact = parts <= 1 and holds_scaled_weights(torch.bfloat16, parse_scheme(problem.spec))
    planes, token_tiles = (1, 8) if is_exact else (3, 4)
    config = Config(
        describe_scheme(problem.spec),
        gpu.arch,
        problem.dtype,
        problem.aligned,
        token_tiles=token_tiles,
        output=problem.output,
        grouped=True,
        planes=planes,
    )
    size = token_tiles * _TILE_TOKENS
    tiles, shared_bytes = problem.tiles(size), 2 * 3 * size * _DEPTH * 2  # two stages of planes
    grid = ceil_div(problem.cols, WARPS * _WARP_COLS) * tiles
    return Plan(Launch(LINEAR_TRANSPOSED, config, grid, shared_bytes), size, tiles)
