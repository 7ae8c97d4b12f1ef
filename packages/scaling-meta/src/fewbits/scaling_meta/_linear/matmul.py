"""The matmul of two packed matrices: on FP8 or FP4 tensor cores if a trial passes, or emulated.

Emulation dequantizes both operands, which is exact even in bf16. A global scale would spoil that,
so there it is applied to the accumulators, as tensor cores do.
"""

from __future__ import annotations

import functools
import warnings

import torch
from torch import Tensor

from fewbits.kernels import E2M1, E8M0, PackedMatrix, Scheme, cast_fp4
from fewbits.kernels import _direct as direct

from .. import _internals
from .._casts import cast_untransposed
from . import amx
from .recipes import RECIPES
from .scaled_mm import scaled_mm

# From torch 2.8, a GPU can return the fp32 accumulator of a bf16 matmul.
_MM_HAS_OUT_DTYPE = "dtype" in torch.ops.aten.mm.overloads()


def operand_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype that operands are dequantized to. Either accumulates in fp32, and rounds once."""
    if device.type == "cuda" and _architecture(device) >= 80:
        narrow = dtype == torch.bfloat16 or _MM_HAS_OUT_DTYPE
    else:
        narrow = device.type == "cpu" and (
            amx.gemm() is not None or (dtype == torch.bfloat16 and _internals.cpu_has_bf16_matmul())
        )
    return torch.bfloat16 if narrow else torch.float32


def multiply_on_cpu(
    a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None, factor: float = 1.0
) -> None:
    """Writes ``factor * a @ b + bias`` to ``out``, for operands in ``operand_dtype``."""
    through_mkl = a.dtype == torch.bfloat16 != out.dtype
    dtype = torch.float32 if through_mkl else a.dtype
    sums = out if out.dtype == dtype else out.new_empty(out.shape, dtype=dtype)
    if through_mkl:
        amx.multiply(a, b, sums, bias, factor)
    elif bias is None and factor == 1:
        torch.mm(a, b, out=sums)
    else:
        addend, beta = (a.new_zeros(()), 0) if bias is None else (bias.to(dtype), 1)
        torch.addmm(addend, a, b, beta=beta, alpha=factor, out=sums)
    if sums is not out:
        out.copy_(sums)


def decoded_mm(a: PackedMatrix, b: PackedMatrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    operand, divisors = operand_dtype(a.codes.device, dtype), None
    if operand != torch.float32 and a.global_scale is not None and b.global_scale is not None:
        divisors, one = (a.global_scale, b.global_scale), torch.ones_like(a.global_scale)
        a, b = a._replace(global_scale=one), b._replace(global_scale=one)
    left, right = direct.dequantize(operand, a), direct.dequantize(operand, b).t()
    if left.is_cpu:
        out: Tensor = left.new_empty((a.rows, b.rows), dtype=dtype)
        factor = 1.0 if divisors is None else 1 / divisors[0].item() / divisors[1].item()
        multiply_on_cpu(left, right, out, bias, factor)
        return out
    with torch.autocast(left.device.type, enabled=False):
        if divisors is None and operand in (dtype, torch.float32):
            out = left @ right if bias is None else torch.addmm(bias.to(operand), left, right)
            return out.to(dtype)
        wide = _MM_HAS_OUT_DTYPE
        sums = (
            torch.mm(left, right, out_dtype=torch.float32) if wide else left.float() @ right.float()
        )
    sums = sums if divisors is None else sums.mul_(divisors[0].reciprocal() / divisors[1])
    return (sums if bias is None else sums.add_(bias)).to(dtype)


@functools.cache
def _architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 0 if torch.version.hip else 10 * major + minor


def _is_mxfp4(scheme: Scheme) -> bool:
    return (scheme.element, scheme.scale) == (E2M1, E8M0)


def _trial_operand(rows: int, scheme: Scheme, device: torch.device, spacing: int) -> PackedMatrix:
    """Positive, ragged, and with scales that differ along both sides, so a wrong layout shows."""
    row, col = torch.arange(rows, device=device)[:, None], torch.arange(600, device=device)
    powers = (row * row + row // 128 + col // 32 + (1 + row // 128) * (col // 128)) % 5 + row // 128
    values = (1 + (row + col) % 7) << (powers + col // 128 % 3)
    kept = col % spacing == col // spacing % spacing
    cast = cast_fp4 if scheme.element == E2M1 else cast_untransposed
    return cast((values * kept).float() / 4096, scheme)


def trial_failure(recipe: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Runs each of the recipe's matmuls once on small operands, and says what went wrong, or None.

    FP8 tensor cores truncate to 13 bits, at most three times for each term that is not zero: the
    term, the accumulator and the result. So only one column in 32 is nonzero. Those 19 terms lose
    57 * 2^-13 at most, and two roundings to bf16 add 2^-7, which stays below the tolerance of 2^-6.
    """
    schemes = RECIPES[recipe]
    pairs = (schemes.input, schemes.weight), (schemes.ograd, schemes.weight)
    for first, second in {*pairs, (schemes.ograd, schemes.input), (schemes.input, schemes.ograd)}:
        a = _trial_operand(150, first, device, spacing=32)
        b = _trial_operand(272, second, device, spacing=1)
        for bias in None, torch.ones(b.rows, dtype=dtype, device=device):
            try:
                actual = scaled_mm(a, b, bias, dtype).float()
            except torch.OutOfMemoryError:
                raise
            except (AttributeError, RuntimeError, ValueError) as error:
                return f"torch's scaled matmul refuses it ({str(error).splitlines()[0]})"
            if not torch.allclose(actual, decoded_mm(a, b, bias, torch.float32), 2**-6, 0):
                return "torch's scaled matmul gave a wrong product in a trial"
    return None


@functools.cache
def tensor_core_obstacle(recipe: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the recipe's tensor cores are not used, or None."""
    schemes = RECIPES[recipe]
    oldest, precision = schemes.oldest_arch, schemes.precision
    if device.type != "cuda" or _architecture(device) < oldest:
        return f"its {precision} products need an NVIDIA GPU of sm_{oldest} or later"
    if _is_mxfp4(schemes.input) and dtype != torch.bfloat16:
        return "torch returns mxfp4 products only in bfloat16"
    with torch.autocast(device.type, enabled=False):
        failure = trial_failure(recipe, device, dtype)
    if failure:
        warnings.warn(
            f"The {recipe} recipe in {dtype} is not using {device}'s {precision} tensor cores: "
            f"{failure}.",
            stacklevel=2,
        )
    return failure


def quantized_matmul(
    a: PackedMatrix, b: PackedMatrix, recipe: str, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """``a @ b.T + bias``, in ``dtype``."""
    device = a.codes.device
    bias = None if bias is None else bias.to(dtype).contiguous()
    empty = not (a.rows and b.rows and a.cols)
    rounds_twice = bias is not None and _is_mxfp4(a.scheme)
    if empty or rounds_twice or tensor_core_obstacle(recipe, device, dtype):
        return decoded_mm(a, b, bias, dtype)
    with torch.autocast(device.type, enabled=False):
        return scaled_mm(a, b, bias, dtype)
