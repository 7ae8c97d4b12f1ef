"""The fused AdamW step on an 8-bit first moment and a 16-bit second moment."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.dispatch import backend_for
from .._backends.reference.training import moment_unit
from .._backends.subnormals import keeping_subnormals
from .._backends.training_args import AdamStep, AdamTensors
from .._formats import E4M3
from .._internals import is_intercepted, same_forms_as
from .._packed import require_form
from .codec import decode, encode
from .registry import define, require_kernel_dtype


def adamw_step_(
    param: Tensor | Sequence[Tensor],
    grad: Tensor | Sequence[Tensor],
    codes: Tensor | Sequence[Tensor],
    squares: Tensor | Sequence[Tensor],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    noise: int | Sequence[int],
    decoupled: bool = True,
    maximize: bool = False,
) -> None:
    """Step number ``step``, from 1, of torch's AdamW, in place and in one pass.

    ``squares`` is the second moment in bf16, and ``codes`` the first as ``adamw_moment`` reads it.
    Both start as zeros. They, and a 16-bit parameter, are rounded stochastically by ``noise`` plus
    the flat index, so ``noise`` must be 32 fresh random bits. Gradients beyond 2^63 are clipped to
    it, and one that is not finite makes its parameter NaN.

    Given sequences, with a ``noise`` for each parameter, it steps them all in one call, to the
    same bits as one by one. Their shapes, dtypes and devices may differ.
    """
    beta1, beta2 = betas
    if step < 1 or not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(
            f"adamw_step_: needs a step of 1 or more and betas in [0, 1), not {step} and {betas}."
        )
    sign = -1.0 if maximize else 1.0
    numbers = [
        *((0.0, 1 - lr * weight_decay) if decoupled else (sign * weight_decay, 1.0)),
        *(beta1, sign * (1 - beta1), beta2, 1 - beta2),
        1 / math.sqrt(1 - beta2**step),
        eps,
        lr / (1 - beta1**step),
    ]
    columns = [[t] if isinstance(t, Tensor) else list(t) for t in (param, grad, codes, squares)]
    noises = list(noise) if isinstance(noise, Sequence) else [noise]
    if len(set(lengths := [*map(len, columns), len(noises)])) > 1:
        raise ValueError(
            "adamw_step_: needs as many parameters as gradients, codes, squares and noises, not "
            f"{lengths}."
        )
    if noises:
        (_adamw_op if _needs_dispatcher(columns) else _direct)(*columns, numbers, noises)


def _needs_dispatcher(columns: list[list[Tensor]]) -> bool:
    """Where nothing watches the operator, it is spared converting each tensor there and back."""
    if torch.compiler.is_compiling() or is_intercepted():
        return True
    kinds = set(map(type, itertools.chain(*columns)))
    return not kinds <= {Tensor, torch.nn.Parameter} or columns[0][0].is_meta


def adamw_moment(codes: Tensor, squares: Tensor) -> Tensor:
    """The first moment in fp32: E4M3, in units of the power of two nearest to the second's root."""
    return decode(codes, E4M3) * moment_unit(squares)


def encode_adamw_moment(moment: Tensor, squares: Tensor) -> Tensor:
    """The inverse of ``adamw_moment``, to the nearest code. ``squares`` must be in bf16 already."""
    if squares.dtype != torch.bfloat16:
        raise TypeError(f"encode_adamw_moment: squares must be bfloat16, not {squares.dtype}.")
    return encode(moment.float() / moment_unit(squares), E4M3)


def _check_adamw(*arguments: Any) -> None:
    if len({param.is_meta for param in arguments[0]}) > 1:  # the dispatcher would step none
        raise ValueError("adamw_step_: some of the parameters are on the meta device.")
    for param, grad, codes, squares in zip(*arguments[:4], strict=True):
        require_kernel_dtype("adamw_step_", "the parameter", param.dtype)
        for what, tensor, dtype in (
            ("gradient", grad, param.dtype),
            ("first moment", codes, torch.uint8),
            ("second moment", squares, torch.bfloat16),
        ):
            require_form(f"adamw_step_: the {what}", tensor, param.shape, dtype, param.device)


class _Plan(NamedTuple):
    """Which places of the lists share a call of a back end, and which need contiguous copies."""

    together: list[list[int]]
    strided: list[int]
    fits: Callable[..., bool]


# Checking and sorting small tensors takes longer than their step, so the outcome is remembered.
_plans: dict[tuple[int, int], _Plan] = {}
_MOST_PLANS = 1024


def _plan_for(*columns: list[Tensor]) -> _Plan:
    tensors = tuple(itertools.chain(*columns))
    key = len(tensors), id(tensors[0])
    if (plan := _plans.get(key)) is not None and plan.fits(*tensors):
        return plan
    _check_adamw(*columns)
    together, strided = collections.defaultdict(list), []
    for place, row in enumerate(zip(*columns, strict=True)):
        if not all(tensor.is_contiguous() for tensor in row):
            strided.append(place)
        elif row[0].numel():
            together[row[0].dtype, row[0].device].append(place)
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    plan = _plans[key] = _Plan(list(together.values()), strided, same_forms_as(tensors))
    return plan


def _adamw(
    params: list[Tensor],
    grads: list[Tensor],
    codes: list[Tensor],
    squares: list[Tensor],
    numbers: list[float],
    noises: list[int],
) -> None:
    plan, step = _plan_for(params, grads, codes, squares), AdamStep._make(numbers)
    columns = AdamTensors(params, grads, codes, squares, noises)
    for places in plan.together:
        # Threads would race over memory that is stepped twice.
        is_distinct = len({params[place].data_ptr() for place in places}) == len(places)
        for batch in [places] if is_distinct else [[place] for place in places]:
            parts = ([column[place] for place in batch] for column in columns)
            chosen = columns if len(batch) == len(params) else AdamTensors._make(parts)
            backend_for(chosen.params[0]).adamw(chosen, step)
    for place in plan.strided:
        p, g, m, v = (column[place].detach().contiguous() for column in columns[:4])
        backend_for(p).adamw(AdamTensors([p], [g], [m], [v], [noises[place]]), step)
        for tensor, result in (params[place], p), (codes[place], m), (squares[place], v):
            if not tensor.is_contiguous():
                tensor.detach().copy_(result)
    torch.autograd.graph.increment_version([*params, *codes, *squares])


_direct = keeping_subnormals(_adamw)
_adamw_op = define(
    "adamw_step(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] codes, Tensor(c!)[] squares,"
    " float[] numbers, SymInt[] noises) -> ()",
    _check_adamw,
    _adamw,
)
