import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fewbits.scaling_meta import Dtypes, ScalingMeta, ScalingTensor, compute_scale

E4M3 = Dtypes.kfloat8_e4m3


def test_known_scales(device):
    amax = torch.tensor([1, 3, 448, 449, 1000, 0, math.nan, math.inf, -1, 1e-36], device=device)
    expected = [256, 128, 1, 0.5, 0.25, 8, 8, 8, 8, 2.0**126]
    assert compute_scale(amax, torch.tensor(8.0), E4M3).tolist() == expected
    assert compute_scale(1.0, 8.0, E4M3, margin=2) == 64


@given(st.floats(2.0**-80, 2.0**80, width=32), st.sampled_from(list(Dtypes)[:3]), st.integers(0, 9))
def test_the_scale_is_the_largest_power_of_two_that_fits(amax, qtype, margin):
    scale = compute_scale(amax, 1.0, qtype, margin=margin).item()
    reach = Fraction(amax) * Fraction(scale) * 2**margin
    assert math.frexp(scale)[0] == 0.5
    assert reach <= Fraction(torch.finfo(qtype.value).max) < 2 * reach


@pytest.mark.parametrize("qtype", Dtypes)
def test_a_cast_rounds_as_torch_does_and_outlives_updates(qtype, device):
    x, meta = torch.randn(3, 4, 5, device=device), ScalingMeta(qtype)
    tensor = ScalingTensor.cast(x, meta)
    scale = compute_scale(x.abs().max(), 1.0, qtype)
    expected = (x * scale).to(qtype.value).float() / scale
    meta.observe(100.0)
    meta.update()
    assert meta.amax.tolist() == [100]
    assert (tensor.shape, tensor.qtype) == (x.shape, qtype)
    assert torch.equal(tensor.float(), expected)


@pytest.mark.parametrize("qtype", [E4M3, Dtypes.kfloat16])
def test_with_a_history_a_cast_saturates_but_hides_no_infinity(qtype):
    meta = ScalingMeta(qtype)
    meta.observe(torch.finfo(qtype.value).max)
    meta.update()
    values = ScalingTensor.cast(torch.tensor([-1e9, math.inf]), meta).float()
    assert values[0] == -torch.finfo(qtype.value).max
    assert values[1].isnan()


def test_codes_are_paired_with_a_meta():
    meta = ScalingMeta(E4M3)
    meta.scale_inv = 0.5
    tensor = ScalingTensor(torch.tensor([0x38, 0xC0], dtype=torch.uint8), meta)
    assert tensor.meta is meta
    assert tensor.half().tolist() == [0.5, -1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ScalingMeta(torch.float16), "qtype must be"),
        (lambda: ScalingMeta(E4M3, window_size=0), "window_size must be"),
        (lambda: ScalingMeta(E4M3, window_size=10**12), "window_size must be"),
        (lambda: compute_scale(1, 1, E4M3, margin=0.5), "margin must be"),
        (lambda: ScalingTensor(torch.ones(2), ScalingMeta(E4M3)), "ScalingTensor.cast"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
