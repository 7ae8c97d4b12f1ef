"""Stochastic rounding, matmul_fp8 and the base class."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fewbits.fp_quant import FP_Quantize, QuantizationConfig, Quantizer, matmul_fp8


@pytest.mark.parametrize("q_bits", [4, 6, 8, 12])
def test_stochastic_rounding_is_unbiased_and_follows_torchs_seed(q_bits):
    quantizer, draws = FP_Quantize(QuantizationConfig(q_bits, group_size=16)), 4096
    x = torch.linspace(-1, 0.9, 16).bfloat16().repeat(draws, 1)

    def rounded(**options):
        return quantizer.dequantize(quantizer.quantize(x, **options), torch.empty(x.shape))

    torch.manual_seed(0)
    first, second = rounded(stochastic_mode=True), rounded(stochastic_mode=True)
    torch.manual_seed(0)
    assert torch.equal(rounded(stochastic_mode=True), first)
    assert not torch.equal(first, second)
    bound = 5 * (first.amax(0) - first.amin(0)) / 2 / draws**0.5 + 1e-5  # five standard errors
    assert ((first.double().mean(0) - x[0]).abs() <= bound).all()
    assert ((rounded()[0] - x[0]).abs() > bound).any()


@settings(max_examples=20)
@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 8, 24]), st.sampled_from([2, 3]))
def test_matmul_fp8_multiplies_by_the_values_of_the_codes(rows, cols, group, mantissa_bits):
    quantizer = FP_Quantize(QuantizationConfig(8, mantissa_bits, group))
    codes, meta = quantizer.quantize(torch.randn(rows, cols).bfloat16(), return_meta_tensor=True)
    assert torch.equal(quantizer.scale, meta)
    oracle = {2: ml_dtypes.float8_e5m2, 3: ml_dtypes.float8_e4m3fn}[mantissa_bits]
    values = torch.from_numpy(codes.numpy().view(oracle).astype(np.float32))
    weight = values * quantizer.get_scales().repeat_interleave(group)[: rows * cols].view(rows, -1)
    x = torch.randn(2, 3, rows)
    for scale in meta, quantizer.get_scales():
        torch.testing.assert_close(matmul_fp8(x, codes, scale, group, quantizer), x @ weight)
    found = matmul_fp8(x.bfloat16(), codes, meta, group, quantizer)
    torch.testing.assert_close(found, x.bfloat16() @ weight.bfloat16())


def test_matmul_fp8_names_what_does_not_fit():
    quantizer, x = FP_Quantize(QuantizationConfig(group_size=8)), torch.ones(2, 4)
    codes, scale = quantizer.quantize(torch.ones(4, 8).bfloat16(), return_meta_tensor=True)
    assert torch.equal(matmul_fp8(x.bfloat16(), codes, scale, 8), torch.full((2, 8), 4).bfloat16())
    for message, arguments in {
        "groups of 16, not 8 in groups of 8": (x, codes, scale, 16, quantizer),
        "a row for each": (x.T, codes, scale, 8),
        "2 float32 multipliers": (x, codes, scale, 16),
    }.items():
        with pytest.raises(ValueError, match=message):
            matmul_fp8(*arguments)


def test_a_quantizer_of_ones_own_must_have_both_methods():
    class Halves(Quantizer):
        def quantize(self, input):
            return input.half()

    class Complete(Halves):
        def dequantize(self, input_q):
            return input_q.float()

    with pytest.raises(TypeError, match="dequantize"):
        Halves()
    assert Complete(64).group_size == 64
    assert isinstance(FP_Quantize(), Quantizer)
