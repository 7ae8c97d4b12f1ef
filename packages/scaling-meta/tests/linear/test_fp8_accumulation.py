"""The bounds that a GPU's FP8 matmul must meet, tried on a simulation of its accumulator."""

from functools import partial

import pytest
import torch
from fp8_accumulation import accumulation_bound, simulated_mm
from hypothesis import given
from hypothesis import strategies as st
from test_linear import check_three_matmuls

from fewbits.kernels import cast_fp8, dequantize_blocks
from fewbits.scaling_meta._linear import matmul
from fewbits.scaling_meta._linear.recipes import RECIPES

SHAPE = 40, 150, 33


@pytest.fixture
def tensor_cores(monkeypatch):
    monkeypatch.setattr(matmul, "tensor_core_obstacle", lambda *_: None)
    return partial(monkeypatch.setattr, matmul, "scaled_mm")


def operands(*matrices, role="input"):
    packed = [cast_fp8(matrix, getattr(RECIPES["current"], role))[0] for matrix in matrices]
    return packed, [dequantize_blocks(each).double() for each in packed]


@given(
    depth=st.integers(1, 600),
    spread=st.floats(0, 4),
    signed=st.booleans(),
    role=st.sampled_from(["input", "ograd"]),
    step=st.sampled_from([16, 32]),
)
def test_the_simulation_is_within_the_bound(depth, spread, signed, role, step):
    normal, exponent = torch.randn(2, 2, 8, depth, generator=torch.Generator().manual_seed(depth))
    values = (normal if signed else normal.abs()) * (spread * exponent).exp()
    packed, (a, b) = operands(*values, role=role)
    error = simulated_mm(*packed, None, torch.float64, step) - a @ b.T
    assert (error.abs() <= accumulation_bound(a, b)).all()


def test_one_large_product_among_small_ones_nearly_attains_the_bound():
    row = torch.full((1, 128), 2.75)  # its square is just below 2^-13 of 256's
    row[0, 0] = 256
    packed, (a, b) = operands(row, row)
    error = (a @ b.T - simulated_mm(*packed, None, torch.float64)).item()
    assert error == 127 * 2.75**2
    assert 0.85 < error / accumulation_bound(a, b) <= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_layer_on_simulated_tensor_cores_passes(recipe, dtype, tensor_cores):
    tensor_cores(simulated_mm)
    check_three_matmuls(recipe, *SHAPE, dtype, "cpu")


def with_codes(packed, index, change):
    codes = packed.codes.clone()
    codes[index] = change(codes[index])
    return packed._replace(codes=codes)


FAULTS = {
    "one row lost": lambda a: with_codes(a, -1, torch.zeros_like),
    "the last column lost": lambda a: with_codes(a, (..., -1), torch.zeros_like),
    "two columns swapped": lambda a: with_codes(a, (..., slice(2)), lambda c: c.flip(1)),
    "the codes' last bit lost": lambda a: with_codes(a, ..., lambda c: c & 0xFE),
    "scales 3% too large": lambda a: a._replace(scales=a.scales * 1.03),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_bound_rejects_a_wrong_product(fault, dtype, tensor_cores):
    tensor_cores(lambda a, *rest: simulated_mm(FAULTS[fault](a), *rest))
    with pytest.raises(AssertionError, match="beyond the bound"):
        check_three_matmuls("rowwise", *SHAPE, dtype, "cpu")


def test_the_trial_accepts_simulated_tensor_cores_with_a_bit_to_spare(tensor_cores, monkeypatch):
    monkeypatch.setattr("fp8_accumulation.FRACTION_BITS", 12)
    tensor_cores(simulated_mm)
    assert matmul.trial_failure("rowwise", torch.device("cpu"), torch.bfloat16) is None
