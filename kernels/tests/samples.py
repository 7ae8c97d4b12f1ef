"""Inputs and comparisons that several test modules share."""

import torch
from hypothesis import strategies as st

from fewbits.kernels import E2M1, E2M3, E3M2, E4M3, E4M7, E5M2, E8M0, FloatFormat, Scheme

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
NAMES = ["nvfp4", "mxfp4", "mxfp6", "mxfp6-e3m2", "mxfp8", "fp8", "fp8-tensor", "fp8-block"]
NAMED = [Scheme.parse(name) for name in NAMES]
CUSTOM = [
    Scheme(E2M1, 7, E4M3),
    Scheme(E2M1, (3, 48), torch.float32),
    Scheme(E2M1, 64, E5M2),
    Scheme(E2M1, (1, None), E8M0),
    Scheme(E3M2, (None, 1), E8M0),
    Scheme(E5M2, (None, None)),
    Scheme(E4M7, 512),
]
SCHEMES = NAMED + CUSTOM

schemes = st.sampled_from(NAMED) | st.builds(
    Scheme,
    st.sampled_from([E2M1, E2M3, E3M2, E4M3, E5M2, E4M7, FloatFormat(3, 4, "ieee")]),
    st.tuples(
        st.sampled_from([1, 2, 5, None]), st.sampled_from([1, 3, 8, 16, 24, 32, 48, 128, 256, None])
    ),
    st.sampled_from([E8M0, E4M3, E5M2, torch.float32]),
)


def weights(*shape, dtype=torch.float32, seed=0):
    """Heavy-tailed, so that neighbouring blocks have different scales."""
    generator = torch.Generator().manual_seed(seed)
    normal, spread = torch.randn(2, *shape, generator=generator)
    return (normal * spread.exp()).to(dtype)


def off_by_one(tensor):
    """A contiguous copy that starts one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def assert_same_bits(actual, expected):
    """Any NaN equals any other; zeros must have the same sign."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.is_floating_point():
        assert torch.equal(actual.isnan(), expected.isnan())
        actual, expected = (t.masked_fill(t.isnan(), 0) for t in (actual, expected))
    assert torch.equal(actual.flatten().view(torch.uint8), expected.flatten().view(torch.uint8))


def assert_same_packed(actual, expected):
    assert (actual.scheme, actual.cols) == (expected.scheme, expected.cols)
    if expected.global_scale is not None:
        assert_same_bits(actual.global_scale, expected.global_scale)
    assert_same_bits(actual.scales, expected.scales)
    assert_same_bits(actual.codes, expected.codes)


def assert_within_bound(out, x, weight, bias=None, dtype=None):
    """The standard bound for an fp32 sum in any order, plus one rounding of the result."""
    assert out.dtype == (dtype or x.dtype)
    x, weight = x.double(), weight.double()
    bias = torch.zeros(len(weight)).double() if bias is None else bias.double()
    exact = x @ weight.T + bias
    summing = (x.shape[-1] + 8) * 2.0**-24 * (x.abs() @ weight.abs().T + bias.abs())
    info = torch.finfo(out.dtype)
    rounding = info.eps / 2 * (exact.abs() + summing + info.smallest_normal)
    assert out.shape == exact.shape
    assert ((out - exact).abs() <= summing + rounding).all()
