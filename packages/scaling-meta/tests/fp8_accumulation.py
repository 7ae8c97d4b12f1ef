"""How the FP8 tensor cores of sm_89 and sm_90 accumulate: a simulation, and a bound on its error.

An instruction takes 32 products (16 on sm_89) and the running sum, aligns them to the largest
exponent among them, truncates each to 13 bits below that exponent, adds them exactly, and
truncates the result to 13 bits below its own. A product's exponent is the sum of its factors'
exponent fields.
"""

import math

import torch

from fewbits.kernels import dequantize_blocks
from fewbits.scaling_meta._scales.dtypes import QTYPES

FRACTION_BITS, SMALLEST_STEP = 13, 16
# A scale puts a block's largest magnitude above half of E4M3's 448, and 2^-6 is its least normal.
NORMAL_RANGE = 224 * 2**6


def accumulation_bound(a, b):
    """For each element of ``a @ b.T``, in whatever order the products are taken.

    Truncation shrinks a term, so no running sum passes the total of the positive products or that
    of the negative ones by more than the error so far. No truncation thus loses more than `unit`,
    2^-13 of that peak or of the largest product, where a subnormal factor counts as the least
    normal one. Each product is truncated once, and loses no more than itself. The running sum is
    truncated twice in a step: when it is aligned, and as the result.
    """
    terms = a[:, None] * b
    peak = torch.maximum(terms.clamp(min=0).sum(-1), -terms.clamp(max=0).sum(-1))
    left, right = (t.abs().clamp(min=t.abs().max() / NORMAL_RANGE) for t in (a, b))
    peak = torch.maximum(peak, (left[:, None] * right).amax(-1))
    of_the_sum = 2 * math.ceil(a.shape[1] / SMALLEST_STEP)
    # Solves unit = 2^-13 * (peak + what the running sum's own truncations can add to it).
    unit = peak / (2**FRACTION_BITS - of_the_sum)
    return torch.minimum(terms.abs(), unit[..., None]).sum(-1) + of_the_sum * unit


def power_below(x):
    return torch.where(x == 0, 0, torch.exp2(torch.frexp(x).exponent.to(x.dtype) - 1))


def values_and_powers(packed):
    """Each element's value, and two to the power of its exponent field, both with its scale."""
    dtype = QTYPES[packed.scheme.element].value
    ones = torch.ones(packed.codes.shape).to(dtype).view(torch.uint8)
    scales = dequantize_blocks(packed._replace(codes=ones)).double()
    elements = packed.codes.view(dtype).double()
    return elements * scales, power_below(elements).clamp(min=torch.finfo(dtype).tiny) * scales


def simulated_mm(a, b, bias, dtype, step=32):
    """Takes the place of ``scaled_mm``. At its worst: the sum never moves to an fp32 register."""

    def truncated(x, power):
        unit = power * 2.0**-FRACTION_BITS
        return torch.where(unit == 0, x, (x / unit).trunc() * unit)

    (left, left_powers), (right, right_powers) = values_and_powers(a), values_and_powers(b)
    total = torch.zeros(a.rows, b.rows, dtype=torch.float64)
    for start in range(0, a.cols, step):
        part = slice(start, start + step)
        terms = torch.cat([left[:, None, part] * right[:, part], total[..., None]], -1)
        power = (left_powers[:, None, part] * right_powers[:, part]).amax(-1)
        total = truncated(terms, power.maximum(power_below(total))[..., None]).sum(-1)
        total = truncated(total, power_below(total))
    return total.to(dtype) if bias is None else total.to(dtype) + bias
