"""Chooses a matmul's route, and launches the kernels that expand weights in registers."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._activations import InputRounding
from ..._packed import PackedMatrix
from ..reference import composed
from ..structs import DTYPE_IDS, NO_SCHEME
from . import activations, cublas, driver, scaled
from .activations import Input
from .launch import REDUCTION_BYTES, ROUTE_PAIRS, THREADS, Argument, Config, Launch, is_aligned
from .tiles import RUN, Operands, Plan, Problem, exact_operands, plan_for, plan_transposed

_MAX_FP32_TOKENS = 16
# The kernels for experts number the pairs, and an expert's rows, in 32 bits.
_MAX_COUNT = 1 << 30


def linear(x: Tensor, packed: PackedMatrix, bias: Tensor | None, out: Tensor) -> None:
    rounded_linear(x, packed, bias, out, None)


def rounded_linear(
    x: Tensor,
    packed: PackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    rounding: InputRounding | None,
) -> None:
    x, out = x.view(-1, packed.cols), out.view(-1, packed.rows)
    verdict = False if rounding is None else scaled.serves(x, packed, bias, rounding.activations)
    if verdict is not True:
        _exact_linear(x, packed, bias, out, rounding)
    if rounding is None or verdict is False:
        return
    product = out if verdict is True else torch.empty_like(out)
    scaled.linear(x, packed, bias, product, rounding)
    if isinstance(verdict, Tensor):
        torch.where(verdict, product, out, out=out)


def _exact_linear(
    x: Tensor,
    packed: PackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    rounding: InputRounding | None,
) -> None:
    gpu, tokens, operands = driver.gpu_of(x.device), len(x), _operands(x.dtype, packed, rounding)
    ready = _readied(x, operands, rounding)
    if operands is None and tokens > _MAX_FP32_TOKENS:
        return cublas.linear_in_fp32(ready.values, packed, bias, out)
    if operands and tokens > gpu.tuning.fused_tokens and cublas.takes(ready, operands):
        return cublas.linear(ready, packed, operands, bias, out)
    plan = _plan(packed, operands, ready.values.dtype, out.dtype, ready.activations, tokens)
    if plan.splits == 1:
        return _launch(plan, ready, packed, bias, out)
    sums = out.new_empty(plan.splits, *out.shape, dtype=torch.float32)
    _launch(plan, ready, packed, None, sums)
    cublas.finish(sums, None, None, bias, out)


def grouped_linear(
    x: Tensor,
    packed: PackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    rounding: InputRounding | None,
    experts: Tensor,
    num_experts: int,
) -> None:
    pairs = len(experts)
    if pairs > _MAX_COUNT:
        work = x, packed, bias, out, rounding, experts, num_experts
        return composed.expert_by_expert(linear, rounded_linear, *work)
    operands = _operands(x.dtype, packed, rounding)
    ready = _readied(x, operands, rounding, experts)
    forms = ready.values.dtype, out.dtype, ready.activations
    plan = _plan(packed, operands, *forms, pairs, num_experts)
    routes = _routes(plan, experts, num_experts, len(ready.values))
    # A row without an expert is in no tile.
    _launch(plan, ready, packed, bias, out.zero_(), routes)


def transposed_experts(
    x: Tensor,
    packed: PackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    rounding: InputRounding | None,
    experts: Tensor,
    num_experts: int,
) -> Tensor | None:
    """Fills and returns ``out`` as ``grouped_linear`` would with transposed experts, or is None.

    Each expert may have several global scales.
    """
    pairs, rows, scale = len(experts), packed.rows // num_experts, packed.global_scale
    if max(pairs, rows) > _MAX_COUNT:
        return None
    x = _readied(x, None, rounding, experts).values
    parts = len(scale) // num_experts if scale is not None and scale.ndim else 0
    aligned = is_aligned(rows | packed.cols, packed.codes, out)
    sizes = pairs, rows, packed.cols, num_experts
    problem = Problem(packed.scheme._spec, None, x.dtype, out.dtype, None, aligned, *sizes)
    plan = plan_transposed(driver.gpu_of(x.device), problem, parts)
    tensors = x, bias, out.zero_(), _routes(plan, experts, num_experts, len(x)), *packed[2:]
    bias_id = 0 if bias is None else DTYPE_IDS[bias.dtype]
    driver.run(plan.launch, x.device, *tensors, plan.tiles, rows, packed.cols, bias_id, parts)
    return out


def _routes(plan: Plan, experts: Tensor, num_experts: int, inputs: int) -> Tensor:
    routes = experts.new_empty(plan.tiles, 1 + plan.tile_tokens, 2, dtype=torch.int32)
    config = Config(NO_SCHEME, plan.launch.config.arch, torch.float32, True)
    launch = Launch(ROUTE_PAIRS, config, num_experts, REDUCTION_BYTES + 4 * THREADS)
    sizes = len(experts), len(experts) // inputs, plan.tiles, plan.tile_tokens
    driver.run(launch, experts.device, experts, routes, *sizes)
    return routes


def prepare_linear(
    packed: PackedMatrix, tokens: int, dtype: torch.dtype, bias_dtype: torch.dtype | None
) -> Callable[[int, int, int], None] | None:
    """``linear`` as one launch on the addresses of the input, the bias and the output, or None.

    The input's address must be a multiple of 16, and the weight must stay where it is.
    """
    device, operands = packed.codes.device, _operands(dtype, packed, None)
    most = driver.gpu_of(device).tuning.fused_tokens if operands else _MAX_FP32_TOKENS
    if tokens > most or (operands and packed.cols % RUN):
        return None
    plan = _plan(packed, operands, dtype, dtype, None, tokens)
    rest = _weight_and_sizes(plan, packed, tokens, packed.rows, bias_dtype)
    return driver.prepare(plan.launch, device, None, None, *rest) if plan.splits == 1 else None


def _operands(
    dtype: torch.dtype, packed: PackedMatrix, rounding: InputRounding | None
) -> Operands | None:
    name = None if rounding is None else rounding.activations
    return exact_operands(packed.scheme._spec, dtype, packed.cols, name)


def _readied(
    x: Tensor,
    operands: Operands | None,
    rounding: InputRounding | None,
    experts: Tensor | None = None,
) -> Input:
    """The input, rounded if it is to be, and padded and aligned as the kernels read it."""
    if rounding is not None:
        dtype, scale = operands.dtype if operands else torch.float32, rounding.input_scale
        has_own_scales = scale is not None and scale.ndim
        return activations.as_values(x, rounding, dtype, experts if has_own_scales else None)
    if operands and x.shape[1] % RUN:
        return Input(F.pad(x, (0, -x.shape[1] % RUN)))
    return Input(x.clone() if x.data_ptr() % 16 else x)


def _plan(
    packed: PackedMatrix,
    operands: Operands | None,
    dtype: torch.dtype,
    output: torch.dtype,
    name: str | None,
    tokens: int,
    num_experts: int = 0,
) -> Plan:
    aligned = is_aligned(packed.cols, packed.codes) and packed.scales.data_ptr() % 2 == 0
    sizes = tokens, packed.rows // (num_experts or 1), packed.cols, num_experts
    problem = Problem(packed.scheme._spec, operands, dtype, output, name, aligned, *sizes)
    return plan_for(driver.gpu_of(packed.codes.device), problem)


def _weight_and_sizes(
    plan: Plan, packed: PackedMatrix, tokens: int, rows: int, bias_dtype: torch.dtype | None
) -> tuple[Argument, ...]:
    stride = int(packed.global_scale is not None and packed.global_scale.numel() > 1)
    bias_id = 0 if bias_dtype is None else DTYPE_IDS[bias_dtype]
    return *packed[2:], plan.tiles, tokens, rows, packed.cols, bias_id, stride, plan.splits


def _launch(
    plan: Plan,
    x: Input,
    packed: PackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    routes: Tensor | None = None,
) -> None:
    tokens, rows = out.shape[-2:]
    rest = _weight_and_sizes(plan, packed, tokens, rows, None if bias is None else bias.dtype)
    driver.run(plan.launch, out.device, x.values, bias, out, x.factors, routes, *rest)
