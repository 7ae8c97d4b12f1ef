import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import DTYPES, NAMED, assert_same_bits, assert_same_packed, schemes, weights

from fewbits.kernels import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E4M7,
    E5M2,
    E8M0,
    Key,
    Scheme,
    backend,
    decode,
    dequantize_blocks,
    encode,
    quantize_blocks,
)

BY_CHANCE = {"rounding": "stochastic", "key": Key((11, 12))}
every_format = pytest.mark.parametrize("fmt", [E2M1, E2M3, E3M2, E4M3, E5M2, E4M7, E8M0], ids=str)


def grid_of(fmt):
    return decode(torch.arange(fmt._max_code + 1).to(fmt._code_dtype), fmt)


@every_format
def test_each_gap_is_crossed_in_proportion(device, fmt):
    grid, draws = grid_of(fmt).double(), 4000
    low, high = grid[:-1][:: len(grid) // 64 + 1, None], grid[1:][:: len(grid) // 64 + 1, None]
    for share in 1 / 64, 0.25, 0.5, 0.875:
        for sign in (1, -1) if fmt.signed else (1,):
            x = (sign * (low + share * (high - low))).float().expand(-1, draws).to(device)
            rounded = sign * decode(encode(x, fmt, **BY_CHANCE), fmt).cpu()
            assert ((rounded == low) | (rounded == high)).all()
            miss = (rounded == high).double().mean(1) - share
            deviation = (share * (1 - share) / draws) ** 0.5
            assert miss.abs().max() < 5 * deviation
            assert miss.mean().abs() < 4 * deviation / len(miss) ** 0.5


@every_format
def test_what_needs_no_rounding_is_encoded_as_usual(path, fmt):
    edges = [torch.inf, 3e38, 0, *([] if fmt.specials == "none" else [torch.nan])]
    x = torch.cat([grid_of(fmt), torch.tensor(edges)])
    x = torch.cat([x, -x]).repeat(4)
    assert_same_bits(encode(x, fmt, **BY_CHANCE), encode(x, fmt))


@every_format
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.native
def test_codes_equal_the_reference(path, fmt, dtype):
    x = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16).to(dtype)
    x = torch.cat([x[~x.isnan()], weights(5001, dtype=dtype)])
    with backend("reference"):
        expected = encode(x, fmt, **BY_CHANCE)
    assert_same_bits(encode(x, fmt, **BY_CHANCE), expected)


def assert_blocks_match(x, scheme, scales):
    with backend("reference"):
        expected, _ = quantize_blocks(x, scheme, scales=scales, **BY_CHANCE)
        assert_same_bits(expected.scales, quantize_blocks(x, scheme, scales=scales)[0].scales)
    assert_same_packed(quantize_blocks(x, scheme, scales=scales, **BY_CHANCE)[0], expected)


@given(
    scheme=schemes,
    shape=st.tuples(st.integers(1, 6), st.just(64) | st.integers(1, 200)),
    dtype=st.sampled_from(DTYPES),
    scales=st.sampled_from(["absmax", "search"]),
    last=st.sampled_from([1, 1, torch.nan]),
)
@pytest.mark.native
def test_blocks_equal_the_reference(path, scheme, shape, dtype, scales, last):
    x = weights(*shape, dtype=dtype)
    x[-1, -1] = last
    assert_blocks_match(x, scheme, scales)


@pytest.mark.parametrize("name", ["nvfp4", "fp8-tensor"])
@pytest.mark.native
def test_blocks_equal_the_reference_across_chunks_and_threads(path, name):
    assert_blocks_match(weights(4, 70001), Scheme.parse(name), "absmax")


@pytest.mark.parametrize("scheme", NAMED, ids=str)
def test_blocks_are_unbiased_where_nothing_saturates(device, scheme):
    row, draws = torch.linspace(-1, 1, 32), 16384
    row[[0, 16]] = 1.5  # which every rule of scales leaves in range
    x = row.expand(draws, -1).to(device)
    values = dequantize_blocks(quantize_blocks(x, scheme, **BY_CHANCE)[0]).cpu().double()
    allowed = 4.5 * values.std(0) / draws**0.5 + 1e-6
    assert ((values.mean(0) - row).abs() <= allowed).all()
    nearest = dequantize_blocks(quantize_blocks(x[:1], scheme)[0]).cpu()
    assert ((nearest - row).abs() > allowed).any()


def test_the_stream_never_changes(path):
    x = (torch.arange(3000) / 499).view(3, -1)
    codes = encode(x, E2M1, **BY_CHANCE), quantize_blocks(x, NAMED[0], **BY_CHANCE)[0].codes
    digest = hashlib.sha256(b"".join(bytes(part.flatten().tolist()) for part in codes))
    assert digest.hexdigest()[:16] == "e973db7eaffc8d1f"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounding": "stochastic"}, "given together"),
        ({"key": Key((1, 2))}, "given together"),
        ({"rounding": "up"}, "not 'up'"),
    ],
)
def test_rounding_and_key_must_agree(options, message):
    with pytest.raises(ValueError, match=message):
        encode(torch.ones(1), E4M3, **options)
    with pytest.raises(ValueError, match=message):
        quantize_blocks(torch.ones(1, 1), NAMED[0], **options)
