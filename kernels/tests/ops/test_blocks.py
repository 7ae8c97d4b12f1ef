import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import DTYPES, NAMED, SCHEMES, assert_same_bits, assert_same_packed, schemes, weights

from fewbits.kernels import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E4M7,
    E5M2,
    E8M0,
    PackedMatrix,
    Scheme,
    backend,
    decode,
    dequantize_blocks,
    quantize_blocks,
)

every_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=str)
NVFP4, MXFP4 = NAMED[:2]


def round_trip(x, scheme, scales="absmax"):
    return dequantize_blocks(quantize_blocks(x, scheme, scales=scales)[0], dtype=x.dtype)


def reference_results(x, scheme, scales):
    with backend("reference"):
        packed, amax = quantize_blocks(x, scheme, scales=scales)
        return packed, amax, dequantize_blocks(packed, dtype=x.dtype)


def assert_matches(x, scheme, scales, expected):
    packed, amax = quantize_blocks(x, scheme, scales=scales)
    assert_same_packed(packed, expected[0])
    assert_same_bits(amax, expected[1])
    assert_same_bits(dequantize_blocks(packed, dtype=x.dtype), expected[2])


@pytest.mark.native
@given(
    scheme=schemes,
    shape=st.tuples(st.integers(1, 12), st.integers(1, 300)),
    dtype=st.sampled_from(DTYPES),
    scales=st.sampled_from(["absmax", "search"]),
    exponent=st.sampled_from([0, -10, -22, 12, -120, -135, 124]),
    seed=st.integers(0, 99),
)
def test_bits_equal_the_reference(path, scheme, shape, dtype, scales, exponent, seed):
    x = (weights(*shape, seed=seed).double() * 2.0**exponent).to(dtype)
    assert_matches(x, scheme, scales, reference_results(x, scheme, scales))


@pytest.mark.native
@pytest.mark.parametrize("element", [E2M1, E4M3, E4M7], ids=str)
def test_quotients_beside_every_midpoint_round_as_in_the_reference(path, element):
    # A division that is one unit off in the last place changes these codes.
    generator = torch.Generator().manual_seed(0)
    grid = decode(torch.arange(element._max_code + 1).to(element._code_dtype), element)
    midpoints = ((grid[1:] + grid[:-1]) / 2)[
        torch.randint(len(grid) - 1, (21,), generator=generator)
    ]
    amax = (torch.rand(500, 1, generator=generator) * 250 - 125).exp2()
    near = midpoints * (amax / element.max)
    x = torch.cat([amax, near, near.nextafter(amax), near.nextafter(-amax)], 1)
    scheme = Scheme(element, (1, None))
    assert_matches(x, scheme, "absmax", reference_results(x, scheme, "absmax"))


@pytest.mark.native
@pytest.mark.parametrize("scale", [E8M0, E4M3, torch.float32], ids=str)
@pytest.mark.parametrize("width", [16, 32])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_block_of_a_vector_is_searched_on_its_own(path, scale, width, dtype):
    info, scheme = torch.finfo(dtype), Scheme(E2M1, width, scale)
    x = weights(2, 35, width).clamp(-4, 4) / 4
    x[0, 1], x[0, 2, 0], x[0, 6, 1:] = 0, 1, 0
    for block, size in enumerate([info.max, info.smallest_normal, info.smallest_normal / 64], 2):
        x[0, block] *= size
    for special in 1, torch.inf, torch.nan:
        x[1, 5, 3] = special
        given = x.flatten(1).to(dtype)
        assert_matches(given, scheme, "search", reference_results(given, scheme, "search"))


@functools.cache
def large_case(scheme, shape):
    x = weights(*shape, dtype=torch.bfloat16)
    return x, reference_results(x, scheme, "search")


@pytest.mark.native
@every_scheme
@pytest.mark.parametrize("shape", [(130, 601), (2, 66003)], ids=str)
def test_bits_equal_the_reference_across_chunks_and_threads(path, scheme, shape):
    x, expected = large_case(scheme, shape)
    assert_matches(x, scheme, "search", expected)


@pytest.mark.native
@pytest.mark.parametrize("block", [(None, None), (None, 65541), (4, 1 << 16), (1, 8192)], ids=str)
def test_bits_equal_the_reference_where_threads_share_a_block(path, block):
    scheme = Scheme(MXFP4.element, block)
    x, expected = large_case(scheme, (4, 70001))
    assert_matches(x, scheme, "search", expected)


@pytest.mark.native
@pytest.mark.parametrize("block", [(None, None), (2, 70016)], ids=str)
def test_very_large_blocks_share_a_global_scale(path, block):
    scheme, x = Scheme(E2M1, block, E4M3), weights(3, 70048, dtype=torch.float16)
    assert_matches(x, scheme, "absmax", reference_results(x, scheme, "absmax"))


def test_six_bit_codes_form_a_little_endian_stream(path):
    x = torch.tensor([[7.5, -0.125, 1.0, -7.5, 0.25]])
    stream = sum(code << 6 * i for i, code in enumerate([0x1F, 0x21, 0x08, 0x3F, 0x02]))
    packed, _ = quantize_blocks(x, Scheme.parse("mxfp6"))
    assert bytes(packed.codes[0].tolist()) == stream.to_bytes(4, "little")


def test_known_bytes(path):
    packed, _ = quantize_blocks(torch.ones(1, 32), MXFP4)
    assert (packed.scales.tolist(), packed.codes.tolist()) == ([[125]], [[0x66] * 16])
    packed, _ = quantize_blocks(torch.full((1, 16), 0.75), NVFP4)
    assert packed.global_scale == 3584
    assert packed.scales.view(torch.float8_e4m3fn).float() == 448
    assert packed.codes.tolist() == [[0x77] * 8]


@every_scheme
@pytest.mark.parametrize("scales", ["absmax", "search"])
def test_zeros_come_back_as_zeros(path, scheme, scales):
    x = torch.zeros(3, 40)
    assert_same_bits(round_trip(x, scheme, scales), x)
    x[0] = 1
    assert_same_bits(round_trip(x, scheme, scales)[1:], x[1:])


@every_scheme
def test_zeros_come_back_when_subnormals_are_flushed(path, scheme):
    torch.set_flush_denormal(True)
    try:
        packed, _ = quantize_blocks(torch.zeros(2, 40), scheme)
    finally:
        torch.set_flush_denormal(False)
    assert not packed.codes.any()


def test_the_scale_of_fp16_input_is_not_computed_in_fp16(path):
    x = torch.tensor([[0, 0, 0.1, 0.1]], dtype=torch.float16)
    assert_same_bits(round_trip(x, Scheme(E5M2, (None, None))), x)


@every_scheme
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_largest_numbers_stay_finite(path, scheme, dtype):
    x = (torch.linspace(0.5, 1, 64).double() * torch.finfo(dtype).max).to(dtype)[None]
    for scales in "absmax", "search":
        assert (round_trip(x, scheme, scales).double() / x - 1).abs().max() <= 0.3


@every_scheme
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_a_non_finite_value_poisons_its_block_and_shows_in_amax(path, scheme, bad):
    x = weights(4, 70)
    x[2, 33] = bad
    expected = reference_results(x, scheme, "search")
    assert not expected[1].isfinite()
    assert expected[2][2, 33].isnan()
    assert_matches(x, scheme, "search", expected)


@pytest.mark.parametrize("scheme", NAMED, ids=str)
def test_search_has_no_more_error_than_absmax(scheme):
    x = weights(1024, 1024)  # enough blocks that some must improve
    plain, searched = ((round_trip(x, scheme, s) - x).square().sum() for s in ("absmax", "search"))
    assert searched <= plain
    if scheme.block != (None, None):
        assert searched < plain


def test_a_ragged_edge_gets_its_own_blocks(path):
    x = torch.ones(130, 200)
    x[128:, 128:] = 4
    packed, _ = quantize_blocks(x, Scheme.parse("fp8-block"))
    assert torch.equal(packed.scales, torch.tensor([[1.0, 1.0], [1.0, 4.0]]) / 448)


@every_scheme
def test_views_give_the_bytes_of_their_contiguous_copies(path, scheme):
    base = weights(41, 70, dtype=torch.bfloat16)
    for view in base.t(), base[1::2, 3:], base[1:2, 1:], base[:1].expand(4, -1):
        copy = view.clone(memory_format=torch.contiguous_format)
        assert_same_packed(quantize_blocks(view, scheme)[0], quantize_blocks(copy, scheme)[0])


@every_scheme
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0)])
def test_empty_matrices(scheme, shape):
    assert round_trip(torch.ones(shape), scheme).shape == shape


@pytest.mark.native
@every_scheme
def test_arbitrary_bytes_dequantize_as_in_the_reference(path, scheme):
    packed, _ = quantize_blocks(weights(40, 530), scheme)
    generator = torch.Generator().manual_seed(0)
    for tensor in packed.codes, packed.scales:
        tensor.view(torch.uint8).random_(generator=generator)
    for dtype in DTYPES:
        with backend("reference"):
            expected = dequantize_blocks(packed, dtype=dtype)
        assert_same_bits(dequantize_blocks(packed, dtype=dtype), expected)


@pytest.mark.native
@pytest.mark.parametrize("scale", [E8M0, E4M3, E5M2], ids=str)
@pytest.mark.parametrize("block", [16, 48, (2, 64), (1, None)], ids=str)
def test_every_nibble_under_every_scale_dequantizes_as_in_the_reference(path, scale, block):
    packed, _ = quantize_blocks(weights(512, 115), Scheme(E2M1, block, scale))
    packed.codes[:] = torch.arange(58) * 0x22 + 0x10 + torch.arange(58) // 8
    height, width = packed.scales.shape
    packed.scales[:] = torch.arange(height)[:, None] + 7 * torch.arange(width)
    for dtype in DTYPES[1:]:
        with backend("reference"):
            expected = dequantize_blocks(packed, dtype=dtype)
        assert_same_bits(dequantize_blocks(packed, dtype=dtype), expected)


@pytest.mark.parametrize("cols", [4096, 4099])
def test_an_output_larger_than_the_cache_equals_its_parts(cols):
    part, _ = quantize_blocks(weights(41, cols), NVFP4)
    whole = part._replace(codes=part.codes.repeat(100, 1), scales=part.scales.repeat(100, 1))
    values, expected = (dequantize_blocks(each, dtype=torch.bfloat16) for each in (whole, part))
    assert torch.equal(values, expected.repeat(100, 1))


@pytest.mark.native
@pytest.mark.parametrize("element", [E2M1, E2M3, E3M2, E4M3, E5M2], ids=str)
def test_every_bf16_value_is_quantized_as_in_the_reference(path, element):
    x = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    x = x[x.abs() < 2 * 2.0**element._max_exponent]
    x = torch.cat([x, x[: -len(x) % 31]]).view(-1, 31)
    x = torch.cat([torch.full_like(x[:, :1], element.max), x], 1).view(1, -1)  # all scales are 1
    scheme = Scheme(element, 32, E8M0)
    assert_matches(x, scheme, "absmax", reference_results(x, scheme, "absmax"))


@given(scheme=schemes, ends=st.tuples(st.integers(0, 11), st.integers(0, 11)))
def test_a_row_slice_dequantizes_to_those_rows(scheme, ends):
    packed, _ = quantize_blocks(weights(11, 50), scheme)
    start, stop = sorted(ends)
    part = dequantize_blocks(packed.slice_rows(start, stop))
    assert_same_bits(part, dequantize_blocks(packed)[start:stop])


def test_tensors_that_do_not_fit_the_scheme_never_reach_a_kernel():
    good, _ = quantize_blocks(weights(4, 64), NVFP4)
    for bad, message in [
        (good._replace(cols=66), "packed codes"),
        (good._replace(codes=good.codes.flatten()), "must be a matrix"),
        (good._replace(scales=good.scales[:3]), "packed scales"),
        (good._replace(scales=good.scales.float()), "packed scales"),
        (good._replace(global_scale=None), "needs a global scale"),
        (good._replace(global_scale=good.global_scale.half()), "packed global scale"),
        (PackedMatrix(Scheme(E4M3, 16), *good[1:]), "packed codes"),
    ]:
        with pytest.raises(ValueError, match=message):
            dequantize_blocks(bad)
