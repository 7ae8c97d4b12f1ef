"""The operators of FP8 training. As in _ops.py, one function validates for all."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._backends.adam_step import AdamStep
from .._backends.dispatch import backend_for
from .._backends.training_args import EACH_ROW, MEASURED_BLOCKS, WHOLE, Cast
from .._formats import E4M3, E5M2
from .._key import WORD
from .._packed import PackedMatrix, require_form
from .._scheme import parse_scheme
from .quantization import define, require_kernel_dtype, require_matrix


def _allocate_maxima(x: Tensor, lines: bool) -> Tensor:
    require_matrix("largest_magnitudes", x)
    return x.new_zeros((sum(x.shape),) if lines else (), dtype=torch.float32)


def _maxima(x: Tensor, lines: bool) -> Tensor:
    out = _allocate_maxima(x, lines)
    if x.numel():
        targets = (out, out.new_zeros(())) if lines else (None, out)
        backend_for(x).maxima(x.contiguous(), *targets)
    return out


def _allocate_cast(
    x: Tensor, scheme: str, given: Tensor | None, is_scale: bool, straight: bool, transposed: bool
) -> tuple[Tensor, ...]:
    require_matrix("cast_fp8", x)
    parsed, (rows, cols) = parse_scheme(scheme), x.shape
    block = parsed.block
    known = block in (*MEASURED_BLOCKS, EACH_ROW, WHOLE)
    if parsed.element not in (E4M3, E5M2) or parsed.has_global_scale or not known:
        raise ValueError(
            f"cast_fp8: the scheme needs E4M3 or E5M2 elements, float32 or E8M0 scales, and blocks "
            f"of 1x32, 1x128, 128x128, a row or the whole matrix, which {parsed} does not have."
        )
    if not (straight or transposed):
        raise ValueError("cast_fp8: one of straight and transposed must be true.")
    if is_scale and (block != WHOLE or parsed.scale_dtype != torch.float32):
        raise ValueError(f"cast_fp8: scale= needs a scheme with one float32 scale, not {parsed}.")
    if (given is None) != (block in MEASURED_BLOCKS):
        raise ValueError("cast_fp8: amax= goes with a scale for each row or for the whole matrix.")
    if given is not None:
        size = () if block == WHOLE else (rows + cols,)
        name = "scale" if is_scale else "amax"
        require_form(f"cast_fp8: {name}", given, size, torch.float32, x.device)
    outputs = []
    for wanted, shape in (straight, (rows, cols)), (transposed, (cols, rows)):
        scales_shape = parsed.scales_shape(*shape) if wanted else (0, 0)
        outputs.append(x.new_empty(shape if wanted else (0, 0), dtype=torch.uint8))
        outputs.append(x.new_empty(scales_shape, dtype=parsed.scale_dtype))
    return *outputs, x.new_zeros((), dtype=torch.float32)


def _cast(
    x: Tensor, scheme: str, given: Tensor | None, is_scale: bool, straight: bool, transposed: bool
) -> tuple[Tensor, ...]:
    outputs = _allocate_cast(x, scheme, given, is_scale, straight, transposed)
    if x.numel():
        parsed = parse_scheme(scheme)
        job = Cast(
            parsed,
            None if given is None else given.contiguous(),
            is_scale,
            PackedMatrix(parsed, x.shape[1], *outputs[:2]) if straight else None,
            PackedMatrix(parsed, x.shape[0], *outputs[2:4]) if transposed else None,
        )
        backend_for(x).cast(x.contiguous(), job, outputs[4])
    return outputs


def _check_adamw(param: Tensor, grad: Tensor, codes: Tensor, squares: Tensor, *_: Any) -> None:
    require_kernel_dtype("adamw_step_", "the parameter", param.dtype)
    require_form("adamw_step_: the gradient", grad, param.shape, param.dtype, param.device)
    require_form("adamw_step_: the first moment", codes, param.shape, torch.uint8, param.device)
    require_form(
        "adamw_step_: the second moment", squares, param.shape, torch.bfloat16, param.device
    )


def _adamw(
    param: Tensor, grad: Tensor, codes: Tensor, squares: Tensor, numbers: list[float], noise: int
) -> None:
    _check_adamw(param, grad, codes, squares)
    if not param.numel():
        return
    step, written = AdamStep._make((*numbers, noise & WORD)), (param, codes, squares)
    dense = [tensor.detach().contiguous() for tensor in written]
    backend_for(param).adamw(dense[0], grad.contiguous(), dense[1], dense[2], step)
    for tensor, result in zip(written, dense, strict=True):
        if not tensor.is_contiguous():
            tensor.detach().copy_(result)
        torch.autograd.graph.increment_version(tensor)


maxima = define("maxima(Tensor x, bool lines) -> Tensor", _allocate_maxima, _maxima)
cast = define(
    "cast_fp8(Tensor x, str scheme, Tensor? given, bool is_scale, bool straight, bool transposed)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _allocate_cast,
    _cast,
)
adamw_ = define(
    "adamw_step(Tensor(a!) param, Tensor grad, Tensor(b!) codes, Tensor(c!) squares,"
    " float[] numbers, SymInt noise) -> ()",
    _check_adamw,
    _adamw,
)
