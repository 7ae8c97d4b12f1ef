"""The FP8 casts of training, and the amax reductions that their scales come from."""

from __future__ import annotations

import torch
from torch import Tensor

from .._backends.dispatch import backend_for
from .._backends.training_args import EACH_ROW, MEASURED_BLOCKS, WHOLE, Cast
from .._formats import E4M3, E5M2
from .._packed import PackedMatrix, require_form
from .._scheme import Scheme, parse_scheme
from .registry import define, require_matrix


def largest_magnitudes(x: Tensor, *, lines: bool = False) -> Tensor:
    """The matrix's amax in fp32, or with ``lines`` that of each row and then of each column.

    It is NaN where a NaN is among the values, and zero where there are none.
    """
    amax: Tensor = _maxima_op(x.detach(), lines)
    return amax


def cast_fp8(
    x: Tensor,
    scheme: Scheme,
    *,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    straight: bool = True,
    transposed: bool = False,
) -> tuple[PackedMatrix | None, PackedMatrix | None, Tensor]:
    """The casts of ``x`` and of ``x.T``, each if asked for, and the largest magnitude of ``x``.

    A block is multiplied by the largest power of two, up to 2^126, that keeps it in range, and the
    inverse is stored. A block that is not finite becomes NaN. ``amax`` replaces what
    ``largest_magnitudes`` would find for a scale per row or per matrix. ``scale``, a positive
    scalar, replaces the matrix's scale: then finite values may saturate, and the others become NaN.
    """
    if not isinstance(scheme, Scheme):
        raise TypeError(f"cast_fp8: scheme must be a Scheme, not {scheme!r}.")
    if scale is not None and amax is not None:
        raise ValueError("cast_fp8: give scale= or amax=, not both.")
    given = amax if scale is None else scale
    if given is None and scheme.block not in MEASURED_BLOCKS:
        given = largest_magnitudes(x, lines=scheme.block == EACH_ROW)
    out = _cast_op(x.detach(), scheme._spec, given, scale is not None, straight, transposed)
    return (
        PackedMatrix(scheme, x.shape[1], out[0], out[1]) if straight else None,
        PackedMatrix(scheme, x.shape[0], out[2], out[3]) if transposed else None,
        out[4],
    )


def _allocate_maxima(x: Tensor, lines: bool) -> Tensor:
    require_matrix("largest_magnitudes", x)
    return x.new_zeros((sum(x.shape),) if lines else (), dtype=torch.float32)


def run_maxima(x: Tensor, lines: bool) -> Tensor:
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


_maxima_op = define("maxima(Tensor x, bool lines) -> Tensor", _allocate_maxima, run_maxima)
_cast_op = define(
    "cast_fp8(Tensor x, str scheme, Tensor? given, bool is_scale, bool straight, bool transposed)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _allocate_cast,
    _cast,
)
