import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import DTYPES, assert_same_bits, assert_same_packed, off_by_one, weights

from fewbits.kernels import (
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    Scheme,
    backend,
    cast_fp8,
    dequantize_blocks,
    largest_magnitudes,
)

WHOLE = Scheme(E4M3, (None, None))
SCHEMES = [
    WHOLE,
    Scheme(E5M2, (None, None)),
    Scheme(E4M3, (1, None)),
    Scheme(E4M3, 128),
    Scheme(E4M3, (128, 128)),
    Scheme(E4M3, 32, E8M0),
]
ORACLES = {E4M3: ml_dtypes.float8_e4m3fn, E5M2: ml_dtypes.float8_e5m2}


def assert_as_the_reference(x, scheme, **options):
    *actual, amax = cast_fp8(x, scheme, transposed=True, **options)
    with backend("reference"):
        *expected, expected_amax = cast_fp8(x, scheme, transposed=True, **options)
    assert_same_bits(amax, expected_amax)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_packed(ours, theirs)


def by_definition(x, scheme):
    """Codes and inverse scales, a block at a time, in double precision and with ml_dtypes."""
    x, fmt = x.double().numpy(), scheme.element
    height, width = (side or length for side, length in zip(scheme.block, x.shape, strict=True))
    codes, inverses = np.empty(x.shape, np.uint8), np.empty(scheme.scales_shape(*x.shape))
    for i, j in np.ndindex(inverses.shape):
        place = np.s_[i * height : (i + 1) * height, j * width : (j + 1) * width]
        inverses[i, j] = 2.0 ** -math.floor(math.log2(fmt.max / np.abs(x[place]).max()))
        codes[place] = (x[place] / inverses[i, j]).astype(ORACLES[fmt]).view(np.uint8)
    scales = np.log2(inverses) + 127 if scheme.scale == E8M0 else inverses
    return torch.from_numpy(codes), torch.from_numpy(scales).to(scheme.scale_dtype)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_both_casts_follow_the_definition(path, scheme):
    x = weights(131, 150)
    straight, transposed, amax = cast_fp8(x, scheme, transposed=True)
    assert amax == x.abs().max()
    for packed, source in (straight, x), (transposed, x.T):
        codes, scales = by_definition(source, scheme)
        assert_same_bits(packed.codes, codes)
        assert_same_bits(packed.scales, scales)


@pytest.mark.parametrize("fmt", ORACLES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_16_bit_value_under_a_given_scale(path, fmt, dtype):
    x = torch.arange(-(1 << 15), 1 << 15).short().view(dtype).view(256, 256)
    straight, transposed, amax = cast_fp8(
        x, Scheme(fmt, (None, None)), scale=torch.tensor(3.0), transposed=True
    )
    clipped = (x.float() * 3).clamp(-fmt.max, fmt.max).nan_to_num().numpy()
    expected = torch.from_numpy(clipped.astype(ORACLES[fmt]).view(np.uint8))
    assert torch.equal(straight.codes[x.isfinite()], expected[x.isfinite()])
    assert torch.equal(dequantize_blocks(straight).isnan(), ~x.isfinite())
    assert torch.equal(transposed.codes.T, straight.codes)
    assert straight.scales == torch.tensor(1 / 3)
    assert amax.isnan()


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("value", [math.inf, -math.nan])
def test_a_block_that_is_not_finite_becomes_nan(path, scheme, value):
    x = weights(2, 160)
    x[1, 159] = value
    straight, transposed, amax = cast_fp8(x, scheme, transposed=True)
    assert not amax.isfinite()
    assert dequantize_blocks(straight)[1, 128:].isnan().all()
    assert dequantize_blocks(transposed)[159].isnan().all()
    assert dequantize_blocks(straight)[0, 0].isnan() == (scheme.block == (None, None))
    assert_as_the_reference(x, scheme)


@pytest.mark.parametrize("value", [0.0, 2.0**-130, 448 * 2.0**-127, 448.0, 2.0**127])
def test_the_ends_of_the_range_come_back_exactly(path, value):
    x = torch.full((2, 3), -value)
    for scheme in SCHEMES:
        assert_same_bits(dequantize_blocks(cast_fp8(x, scheme)[0]), x)


@pytest.mark.native
@settings(max_examples=20)
@given(
    scheme=st.sampled_from(SCHEMES),
    dtype=st.sampled_from(DTYPES),
    rows=st.sampled_from([1, 3, 32, 45, 128, 161]),
    cols=st.sampled_from([1, 17, 64, 129, 288]),
    layout=st.sampled_from([torch.clone, off_by_one, lambda x: x.T.contiguous().T]),
)
def test_any_shape_gives_the_references_bits(path, scheme, dtype, rows, cols, layout):
    assert_as_the_reference(layout(weights(rows, cols, dtype=dtype)), scheme)


@pytest.mark.parametrize("shape", [(300, 900), (3, 4200)])
def test_largest_magnitudes(path, shape):
    x = weights(*shape, dtype=torch.bfloat16)
    assert largest_magnitudes(x) == x.abs().max()
    expected = torch.cat([x.abs().amax(1), x.abs().amax(0)]).float()
    assert torch.equal(largest_magnitudes(x, lines=True), expected)


def test_a_shard_with_the_whole_amax_gets_its_part_of_the_whole_cast(path):
    x = weights(8, 40)
    whole = cast_fp8(x, WHOLE, straight=False, transposed=True)[1]
    shard = cast_fp8(x[:1], WHOLE, amax=largest_magnitudes(x), straight=False, transposed=True)[1]
    assert torch.equal(shard.codes, whole.codes[:, :1])
    assert shard.scales == whole.scales


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_no_rows(device, scheme):
    straight, transposed, amax = cast_fp8(torch.ones(0, 5, device=device), scheme, transposed=True)
    assert dequantize_blocks(straight).shape == (0, 5)
    assert dequantize_blocks(transposed).shape == (5, 0)
    assert amax == 0


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        (Scheme(E2M1, 32), {}, "needs E4M3 or E5M2"),
        (Scheme(E4M3, 64), {}, "blocks of 1x32"),
        (Scheme(E4M3, 32), {"scale": torch.ones(())}, "one float32 scale"),
        (Scheme(E4M3, 32), {"amax": torch.ones(())}, "amax= goes with"),
        (Scheme(E4M3, (1, None)), {"amax": torch.ones(2)}, r"shape \(5,\)"),
        (WHOLE, {"scale": torch.ones(()).half()}, "scale must be torch.float32"),
        (WHOLE, {"scale": torch.ones(()), "amax": torch.ones(())}, "not both"),
        (WHOLE, {"straight": False}, "must be true"),
    ],
)
def test_bad_arguments_are_named(scheme, options, message):
    with pytest.raises(ValueError, match=message):
        cast_fp8(torch.ones(2, 3), scheme, **options)


def test_the_ops_pass_opcheck(device):
    x, ops = weights(40, 9).T.to(device), torch.ops.fewbits
    torch.library.opcheck(ops.maxima.default, (x, True))
    torch.library.opcheck(ops.cast_fp8.default, (x, "mxfp8", None, False, True, True))
    torch.library.opcheck(ops.cast_fp8.default, (x, "fp8-tensor", x.max(), True, True, False))
