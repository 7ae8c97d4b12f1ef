"""The casts of FP4 training. test_check.py compares the back ends over every option."""

import hashlib
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import DTYPES, assert_same_bits, weights

from fewbits.kernels import (
    E2M1,
    Key,
    Scheme,
    backend,
    cast_fp4,
    dequantize_blocks,
    hadamard_maxima,
    keyed_normal_,
)

NVFP4, MXFP4 = Scheme.parse("nvfp4"), Scheme.parse("mxfp4")
KEY = Key((1, 2))
each_scheme = pytest.mark.parametrize("scheme", [NVFP4, MXFP4], ids=str)
# Transformer Engine's matrix: its signs, times Sylvester's construction.
SIGNS = torch.tensor([1.0, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
SYLVESTER = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
HADAMARD = SIGNS[:, None] * SYLVESTER / 4


def square(scheme):
    return Scheme(E2M1, (scheme.block[1],) * 2, scheme.scale)


def assert_same_cast(actual, expected):
    assert actual[:2] == expected[:2]
    for ours, theirs in zip(actual[2:], expected[2:], strict=True):
        if theirs is not None:
            assert_same_bits(ours, theirs)


@pytest.mark.parametrize(
    ("scheme", "hadamard", "digest"),
    [
        (NVFP4, False, "b299902fe83d92d2"),
        (square(NVFP4), False, "5fedfb3569acc7ba"),
        (NVFP4, True, "6bebae4773b6481a"),
    ],
    ids=["rows", "square", "hadamard"],
)
def test_nvfp4_has_the_bytes_of_transformer_engines_reference(path, scheme, hadamard, digest):
    """The digests are of what its NVFP4QuantizerRef, at commit d0067d0da, makes of x and x.T."""
    x = keyed_normal_(torch.empty(48, 64), KEY)
    # Integers meet ties, and have exact sums. They also have no -0, whose sign that code drops.
    x = (x * x * x * 64).round().int().float()
    casts = cast_fp4(x, scheme), cast_fp4(x, scheme, transposed=True, hadamard=hadamard)
    data = b"".join(part.numpy().tobytes() for cast in casts for part in cast[2:4])
    assert hashlib.sha256(data).hexdigest()[:16] == digest


def test_ties_go_to_the_even_code_as_in_ml_dtypes(path):
    x = torch.arange(-96, 97)[:, None].repeat(1, 32) / 16
    x[:, 0] = 6
    expected = x.numpy().astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    assert np.array_equal(dequantize_blocks(cast_fp4(x, MXFP4)), expected)


@each_scheme
def test_the_transform_is_transformer_engines_matrix_over_padded_tokens(path, scheme):
    x = torch.randint(-99, 99, (40, 19)).float()  # so that any order of the sums is exact
    rotated = (torch.cat([x, torch.zeros(8, 19)]).T.reshape(19, 3, 16) @ HADAMARD).flatten(1)
    assert hadamard_maxima(x).tolist() == [x.abs().max(), rotated.abs().max()]
    ours = cast_fp4(x, scheme, transposed=True, hadamard=True)
    assert torch.equal(dequantize_blocks(ours), dequantize_blocks(cast_fp4(rotated, scheme)))


@each_scheme
def test_square_blocks_share_their_largest_scale_and_survive_a_transpose(path, scheme):
    x, side = weights(70, 45), scheme.block[1]
    packed, flipped = (cast_fp4(x, square(scheme), transposed=flag) for flag in (False, True))
    bands = cast_fp4(x, scheme).scales.split(side)
    assert torch.equal(packed.scales, torch.stack([band.amax(0) for band in bands]))
    assert_same_bits(dequantize_blocks(flipped), dequantize_blocks(packed).T.contiguous())


@each_scheme
def test_stochastic_rounding_is_unbiased_up_to_each_blocks_largest_value(scheme):
    count, row = 1 << 14, weights(1, 256)
    packed = cast_fp4(row.repeat(count, 1), scheme, key=KEY)
    values = dequantize_blocks(packed).double()
    # No gap between codes is wider than half of the block's largest value, rounded up.
    tops = values.abs().amax(0).view(-1, scheme.block[1]).amax(1).repeat_interleave(scheme.block[1])
    assert ((values.mean(0) - row[0]).abs() <= 4.5 * tops / 4 / math.sqrt(count)).all()
    errors = values - row
    correlations = errors[:, errors.std(0) > tops / 50].T.corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 5.5 / math.sqrt(count)


@each_scheme
def test_a_shard_with_its_origin_gets_the_noise_of_the_whole(path, scheme):
    x = weights(40, 96)
    options = {"key": KEY, "amax": x.abs().max() if scheme.has_global_scale else None}
    whole = cast_fp4(x, scheme, **options)
    part = cast_fp4(x[5:, 32:], scheme, origin=(5, 32), **options)
    assert torch.equal(part.codes, whole.codes[5:, 16:])
    assert not torch.equal(cast_fp4(x[5:, 32:], scheme, **options).codes, part.codes)


@each_scheme
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_what_is_not_finite_makes_its_block_nan(path, scheme, value):
    x = weights(64, 3)
    x[40, 1] = value
    expected = torch.ones(3, 64, dtype=torch.bool)
    if not scheme.has_global_scale:
        expected[[0, 2]], expected[1, :32] = False, False
    for key in None, KEY:
        packed = cast_fp4(x, scheme, transposed=True, hadamard=True, key=key)
        assert torch.equal(dequantize_blocks(packed).isnan(), expected)
    assert dequantize_blocks(cast_fp4(x, NVFP4, amax=torch.tensor(1.0)))[40].isnan().all()


@pytest.mark.native
@settings(max_examples=12)
@given(
    st.tuples(st.integers(0, 70), st.integers(0, 70)),
    st.sampled_from([NVFP4, MXFP4]),
    st.sampled_from(DTYPES),
    st.sampled_from([-140, -120, -20, 0, 121]),
    st.tuples(st.booleans(), st.booleans()),
)
def test_any_shape_and_magnitude_gives_the_references_bits(
    path, shape, scheme, dtype, power, flags
):
    x = (weights(*shape) * 2.0 ** (power / 2) * 2.0 ** (power / 2)).to(dtype)
    options = {"transposed": flags[0], "hadamard": flags[0], "key": KEY if flags[1] else None}
    with backend("reference"):
        expected = cast_fp4(x, scheme, **options)
    assert_same_cast(cast_fp4(x, scheme, **options), expected)


def test_the_operators_pass_opcheck(device):
    x = torch.randn(20, 5, device=device).T
    torch.library.opcheck(torch.ops.fewbits.hadamard_maxima.default, (x,))
    arguments = x, "nvfp4", True, True, x.abs().max(), KEY.words, 3, 8
    torch.library.opcheck(torch.ops.fewbits.cast_fp4.default, arguments)


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("nvfp4", {}, "must be a Scheme"),
        (Scheme.parse("mxfp8"), {}, "must be nvfp4 or mxfp4"),
        (NVFP4, {"hadamard": True}, "needs transposed=True"),
        (square(NVFP4), {"hadamard": True, "transposed": True}, "blocks of one row"),
        (MXFP4, {"amax": torch.ones(())}, "only nvfp4 has"),
        (NVFP4, {"amax": torch.ones(2)}, "amax must be"),
        (NVFP4, {"key": 3}, "must be a Key"),
        (NVFP4, {"origin": (0, 4)}, "multiple of 8"),
        (NVFP4, {"origin": (-1, 0)}, "from 0"),
    ],
)
def test_bad_arguments_are_named(scheme, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cast_fp4(torch.ones(4, 4), scheme, **options)
