"""The matmul of two packed matrices: on FP8 tensor cores if a trial passes, and else emulated.

Emulation dequantizes both operands, which is exact even in bf16. A global scale would spoil that,
so there it is applied to the accumulators, as tensor cores do.
"""

from __future__ import annotations

import functools
import warnings

import torch
from torch import Tensor

from fewbits.kernels import PackedMatrix, Scheme, dequantize_blocks

from .. import _internals
from .._casts import cast_untransposed
from .recipes import RECIPES
from .scaled_mm import scaled_mm

# From torch 2.8, a GPU can return the fp32 accumulator of a bf16 matmul.
_MM_HAS_OUT_DTYPE = "dtype" in torch.ops.aten.mm.overloads()


def operand_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype that operands are dequantized to. Either accumulates in fp32, and rounds once."""
    if device.type == "cuda" and _architecture(device) >= 80:
        narrow = dtype == torch.bfloat16 or _MM_HAS_OUT_DTYPE
    else:
        narrow = (
            device.type == "cpu" and dtype == torch.bfloat16 and _internals.cpu_has_bf16_matmul()
        )
    return torch.bfloat16 if narrow else torch.float32


def decoded_mm(a: PackedMatrix, b: PackedMatrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    device, factor = a.codes.device, None
    operand = operand_dtype(device, dtype)
    if operand != torch.float32 and a.global_scale is not None and b.global_scale is not None:
        one = torch.ones_like(a.global_scale)
        factor = one / a.global_scale / b.global_scale
        a, b = a._replace(global_scale=one), b._replace(global_scale=one)
    left, right = dequantize_blocks(a, dtype=operand), dequantize_blocks(b, dtype=operand).t()
    if factor is not None and device.type == "cpu":
        addend, beta = (left.new_zeros(()), 0) if bias is None else (bias, 1)
        return torch.addmm(addend, left, right, beta=beta, alpha=factor.item())
    if factor is not None or operand not in (dtype, torch.float32):
        wide = _MM_HAS_OUT_DTYPE
        sums = (
            torch.mm(left, right, out_dtype=torch.float32) if wide else left.float() @ right.float()
        )
        sums = sums if factor is None else sums.mul_(factor)
        return (sums if bias is None else sums.add_(bias)).to(dtype)
    out = torch.mm(left, right) if bias is None else torch.addmm(bias.to(operand), left, right)
    return out.to(dtype)


@functools.cache
def _architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 0 if torch.version.hip else 10 * major + minor


def _trial_operand(rows: int, scheme: Scheme, device: torch.device, spacing: int) -> PackedMatrix:
    """Positive, ragged, and with scales that differ along both sides, so a wrong layout shows."""
    row, col = torch.arange(rows, device=device)[:, None], torch.arange(600, device=device)
    powers = (row * row + row // 128 + col // 32 + (1 + row // 128) * (col // 128)) % 5 + row // 128
    values = (1 + (row + col) % 7) << (powers + col // 128 % 3)
    kept = col % spacing == col // spacing % spacing
    return cast_untransposed((values * kept).float() / 4096, scheme)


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
            except (RuntimeError, ValueError) as error:
                return f"torch's scaled matmul refuses it ({str(error).splitlines()[0]})"
            if not torch.allclose(actual, decoded_mm(a, b, bias, torch.float32), 2**-6, 0):
                return "torch's scaled matmul gave a wrong product in a trial"
    return None


@functools.cache
def tensor_core_obstacle(recipe: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the FP8 tensor cores are not used, or None."""
    oldest = RECIPES[recipe].oldest_arch
    if oldest is None:
        return "FP4 matmuls are always emulated"
    if device.type != "cuda" or _architecture(device) < oldest:
        return f"its FP8 products need an NVIDIA GPU of sm_{oldest} or later"
    with torch.autocast(device.type, enabled=False):
        failure = trial_failure(recipe, device, dtype)
    if failure:
        warnings.warn(
            f"The {recipe} recipe in {dtype} is not using {device}'s FP8 tensor cores: {failure}.",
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
    multiply = decoded_mm if empty or tensor_core_obstacle(recipe, device, dtype) else scaled_mm
    with torch.autocast(device.type, enabled=False):
        return multiply(a, b, bias, dtype)
