"""The integer kernels, which serve ``activations="int8"``."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import (
    DTYPES,
    NAMED,
    assert_same_bits,
    assert_within_bound,
    off_by_one,
    schemes,
    weights,
)

from fewbits.kernels import (
    Scheme,
    dequantize_blocks,
    packed_linear,
    quantize_blocks,
    round_activations,
)

pytestmark = [pytest.mark.int8, pytest.mark.native]
each_scheme = pytest.mark.parametrize("scheme", NAMED, ids=str)
# One for each direct kernel, and one for the panels.
BATCHES = 1, 2, 3, 4, 11


def pack(rows, cols, scheme):
    return quantize_blocks(weights(rows, cols, seed=1), scheme)[0]


def linear(x, packed, bias=None):
    return packed_linear(x, packed, bias, activations="int8")


def check(x, packed, bias=None, used=slice(None)):
    rounded, weight = round_activations(x, "int8"), dequantize_blocks(packed)
    assert_within_bound(linear(x, packed, bias), rounded[:, used], weight[:, used], bias, x.dtype)


@settings(max_examples=40)
@given(
    scheme=schemes,
    batch=st.integers(1, 4) | st.integers(5, 20),
    shape=st.tuples(st.integers(1, 70), st.integers(1, 600) | st.sampled_from([48, 256, 257, 576])),
    dtype=st.sampled_from(DTYPES),
    bias_dtype=st.sampled_from([None, *DTYPES]),
)
def test_each_output_is_within_the_bound(path, scheme, batch, shape, dtype, bias_dtype):
    packed, x = pack(*shape, scheme), weights(batch, shape[1], dtype=dtype)
    moved = packed._replace(codes=off_by_one(packed.codes), scales=off_by_one(packed.scales))
    check(off_by_one(x), moved, bias_dtype and weights(shape[0], dtype=bias_dtype))


@each_scheme
@pytest.mark.parametrize(("batch", "rows", "cols"), [(1, 133, 528), (5, 35, 2320), (77, 3, 272)])
def test_each_column_meets_its_own_weight_across_slices_and_tasks(path, scheme, batch, rows, cols):
    # With few inputs set the bound is tight, where over a long row it could hide a lost term.
    used = torch.zeros(cols, dtype=torch.bool)
    used[::67] = used[-1] = True
    check(weights(batch, cols) * used, pack(rows, cols, scheme), used=used)


@pytest.mark.bochs
@each_scheme
def test_every_code_and_scale_is_multiplied_exactly(path, scheme):
    packed, generator = pack(70, 32, scheme), torch.Generator().manual_seed(0)
    packed.codes.random_(generator=generator)
    if scheme.has_global_scale:
        packed.scales.copy_(torch.arange(140).view(70, 2) * 73 + 127)
    elif packed.scales.dtype == torch.uint8:
        packed.scales.random_(110, 130, generator=generator)[5] = 255
    weight = dequantize_blocks(packed)
    sound = weight.isfinite().all(1)
    # One input is set in each row, so each output is one product.
    for rows in torch.diag(weights(32)).split([1, 2, 3, 4, 22]):
        out, used = linear(rows, packed), rows.any(0)
        assert torch.equal(out.isnan().all(0), ~sound)
        rounded = round_activations(rows, "int8")
        assert_within_bound(out[:, sound], rounded[:, used], weight[sound][:, used])


@pytest.mark.parametrize("name", ["mxfp4", "mxfp6", "mxfp6-e3m2", "mxfp8"])
def test_the_identity_gives_the_rounded_input_bit_for_bit(path, name):
    x = weights(21, 272) * torch.logspace(-20, 20, 17).repeat_interleave(16)
    x[0, :16] = torch.tensor([127, *range(-7, 8)]) - torch.tensor([0] + [0.5] * 15)  # ties
    x[1, 16:32] = 0
    identity = quantize_blocks(torch.eye(272), Scheme.parse(name))[0]
    for rows in x.split(BATCHES):
        assert torch.equal(linear(rows, identity), round_activations(rows, "int8"))


@each_scheme
def test_the_largest_codes_overflow_no_sum(path, scheme):
    signs = torch.tensor([[1.0] * 4, [-1] * 4, [1, -1, 1, -1], [1, 1, -1, -1]]).repeat(1, 8)
    signs = torch.cat([signs, signs.repeat_interleave(2, 1)[:, :32]])
    packed = quantize_blocks(signs * scheme.element.max, scheme)[0]
    for rows in signs, *signs.split(1):
        check(rows, packed)


@each_scheme
def test_an_input_that_is_not_finite_spoils_only_its_row(path, scheme):
    packed, bias = pack(7, 80, scheme), weights(7)
    for batch in BATCHES:
        x = weights(batch, 80)
        clean = linear(x, packed, bias)
        for value in torch.nan, -torch.inf:
            x[-1, 79] = value
            out = linear(x, packed, bias)
            assert out[-1].isnan().all()
            assert_same_bits(out[:-1], clean[:-1])
        x[-1] = 0
        assert torch.equal(linear(x, packed, bias)[-1], bias)
        x[-1, 3], x[-1, 20:] = 1e30, 1e-30
        check(x, packed)


@pytest.mark.parametrize("scheme", NAMED[:6], ids=str)
@pytest.mark.parametrize("cols", [7, 48, 272])
def test_a_rows_tail_ignores_the_nan_that_starts_the_next_row(path, scheme, cols):
    packed = pack(40, cols, scheme)
    nan = torch.nan if packed.scales.is_floating_point() else 0xFF
    packed.scales[1::2, 0], packed.codes[1::2, 0] = nan, 0xFF
    for batch in 1, 5:
        assert linear(weights(batch, cols), packed).isnan().tolist() == [[False, True] * 20] * batch
