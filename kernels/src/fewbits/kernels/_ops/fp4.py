"""The casts of FP4 training."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._backends.dispatch import backend_for
from .._backends.training_args import HADAMARD, Fp4Cast
from .._formats import E2M1, E4M3, E8M0
from .._key import Key, key_tensor, require_usable_key
from .._packed import PackedMatrix, require_form
from .._scheme import Scheme, parse_scheme
from .casts import largest_magnitudes
from .registry import define, require_matrix

_SCHEMES = {
    Scheme(E2M1, (height, width), scale)._spec
    for width, scale in ((16, E4M3), (32, E8M0))
    for height in (1, width)
}
_LAST_ORIGIN = 1 << 56


def hadamard_maxima(x: Tensor) -> Tensor:
    """Two fp32 numbers: the amax of ``x``, and that of ``x.T`` after ``cast_fp4``'s transform."""
    both: Tensor = _maxima_op(x.detach())
    return both


def cast_fp4(
    x: Tensor,
    scheme: Scheme,
    *,
    transposed: bool = False,
    hadamard: bool = False,
    amax: Tensor | None = None,
    key: Key | None = None,
    origin: tuple[int, int] = (0, 0),
) -> PackedMatrix:
    """``x`` or ``x.T`` in nvfp4 or mxfp4, whose blocks may also be square.

    A block that is not finite becomes NaN, and so do all under a global scale. That scale is
    2688 / ``amax``, where the fp32 scalar ``amax`` is by default that of the values. E4M3 scales
    are rounded to nearest, and E8M0 scales up.

    ``hadamard`` pads the rows of ``x.T`` with zeros to a multiple of 16, and multiplies each run of
    16 by one orthogonal matrix, which cancels in the matmul of two such casts.

    With ``key``, all scales are rounded up so that nothing clips, and values are rounded
    stochastically. The noise depends on the key and on the row and column in the output, counted
    from ``origin``, whose column must be a multiple of 8.
    """
    if not isinstance(scheme, Scheme):
        raise TypeError(f"cast_fp4: scheme must be a Scheme, not {scheme!r}.")
    if amax is None and scheme.has_global_scale:
        amax = hadamard_maxima(x)[1] if hadamard else largest_magnitudes(x)
    words = None if key is None else key_tensor("cast_fp4", key)
    codes, scales, divisor = _cast_op(
        x.detach(), scheme._spec, transposed, hadamard, amax, words, *origin
    )
    cols = _output_shape(x, transposed, hadamard)[1]
    return PackedMatrix(scheme, cols, codes, scales, divisor if scheme.has_global_scale else None)


def _output_shape(x: Tensor, transposed: bool, hadamard: bool) -> tuple[int, int]:
    rows, cols = x.shape[::-1] if transposed else x.shape
    return rows, (cols + HADAMARD - 1) // HADAMARD * HADAMARD if hadamard else cols


def _allocate_maxima(x: Tensor) -> Tensor:
    require_matrix("hadamard_maxima", x)
    return x.new_zeros(2, dtype=torch.float32)


def run_maxima(x: Tensor) -> Tensor:
    out = _allocate_maxima(x)
    if x.numel():
        backend_for(x).hadamard_maxima(x.contiguous(), out)
    return out


def _job(
    transposed: bool, hadamard: bool, amax: Tensor | None, key: Tensor | None, row: int, col: int
) -> Fp4Cast:
    return Fp4Cast(transposed, hadamard, amax, key if key is None else key.contiguous(), (row, col))


def _checked_scheme(x: Tensor, scheme: str, job: Fp4Cast) -> Scheme:
    require_matrix("cast_fp4", x)
    parsed = parse_scheme(scheme)
    if parsed._spec not in _SCHEMES:
        raise ValueError(
            "cast_fp4: the scheme must be nvfp4 or mxfp4, or one of them with square blocks, not "
            f"{parsed}."
        )
    if job.hadamard and not (job.transposed and parsed.block[0] == 1):
        raise ValueError("cast_fp4: hadamard=True needs transposed=True, and blocks of one row.")
    if (job.amax is not None) != parsed.has_global_scale:
        raise ValueError("cast_fp4: amax= goes with a global scale, which only nvfp4 has.")
    if job.amax is not None:
        require_form("cast_fp4: amax", job.amax, (), torch.float32, x.device)
    if job.key is not None:
        require_usable_key("cast_fp4", job.key, x.device)
    if not all(0 <= each <= _LAST_ORIGIN for each in job.origin) or job.origin[1] % 8:
        raise ValueError(
            "cast_fp4: origin must be a row and a column from 0 to 2^56, with the column a "
            f"multiple of 8, not {job.origin}."
        )
    return parsed


def _allocate_cast(x: Tensor, scheme: Scheme, job: Fp4Cast) -> PackedMatrix:
    shape = _output_shape(x, job.transposed, job.hadamard)
    codes = x.new_empty(scheme.codes_shape(*shape), dtype=torch.uint8)
    scales = x.new_empty(scheme.scales_shape(*shape), dtype=torch.uint8)
    divisor = None if job.amax is None else torch.ones_like(job.amax)
    return PackedMatrix(scheme, shape[1], codes, scales, divisor)


def run_cast(x: Tensor, scheme: Scheme, job: Fp4Cast) -> PackedMatrix:
    out = _allocate_cast(x, scheme, job)
    if x.numel():
        backend_for(x).cast_fp4(x.contiguous(), job, out)
    return out


def _with_checks(cast: Any, x: Tensor, scheme: str, *options: Any) -> tuple[Tensor, ...]:
    job = _job(*options)
    *_, codes, scales, divisor = cast(x, _checked_scheme(x, scheme, job), job)
    return codes, scales, x.new_ones((), dtype=torch.float32) if divisor is None else divisor


_maxima_op = define("hadamard_maxima(Tensor x) -> Tensor", _allocate_maxima, run_maxima)
_cast_op = define(
    "cast_fp4(Tensor x, str scheme, bool transposed, bool hadamard, Tensor? amax, Tensor? key,"
    " SymInt first_row, SymInt first_col) -> (Tensor, Tensor, Tensor)",
    lambda *arguments: _with_checks(_allocate_cast, *arguments),
    lambda *arguments: _with_checks(run_cast, *arguments),
)
