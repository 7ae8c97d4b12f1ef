import functools

import ml_dtypes
import numpy as np
import pytest
import torch
from samples import DTYPES, assert_same_bits

from fewbits.kernels import E2M1, E2M3, E3M2, E4M3, E4M7, E5M2, E8M0, FloatFormat, decode, encode

ML_DTYPES = {
    E2M1: ml_dtypes.float4_e2m1fn,
    E2M3: ml_dtypes.float6_e2m3fn,
    E3M2: ml_dtypes.float6_e3m2fn,
    E4M3: ml_dtypes.float8_e4m3fn,
    E5M2: ml_dtypes.float8_e5m2,
    FloatFormat(3, 4, "ieee"): ml_dtypes.float8_e3m4,
    FloatFormat(5, 10, "ieee"): np.float16,
}
every_format = pytest.mark.parametrize("fmt", [*ML_DTYPES, E8M0, E4M7], ids=str)


def gfloat_info(fmt):
    import gfloat.formats

    return {
        E8M0: gfloat.formats.format_info_ocp_e8m0,
        E4M7: gfloat.FormatInfo(
            "e4m7",
            k=12,
            precision=8,
            bias=7,
            is_signed=True,
            domain=gfloat.Domain.Finite,
            has_nz=True,
            num_high_nans=0,
            has_subnormals=True,
            is_twos_complement=False,
        ),
    }[fmt]


def every_code(fmt):
    return np.arange(1 << fmt.bits).astype(np.uint8 if fmt.bits <= 8 else np.uint16)


@functools.cache
def oracle_values(fmt):
    codes = every_code(fmt)
    if fmt in ML_DTYPES:
        return torch.from_numpy(codes.view(ML_DTYPES[fmt]).astype(np.float32))
    import gfloat

    info = gfloat_info(fmt)
    return torch.tensor([gfloat.decode_float(info, int(code)).fval for code in codes])


def oracle_codes(x, fmt):
    """For inputs that the format can hold or saturate to."""
    largest = float(oracle_values(fmt).nan_to_num(0, 0, 0).max())
    values = x.float().clamp(-largest, largest).numpy()
    if fmt in ML_DTYPES:
        return torch.from_numpy(values.astype(ML_DTYPES[fmt]).view(every_code(fmt).dtype))
    if fmt == E8M0:  # gfloat rounds what is far below the smallest value to a zero that E8M0 lacks
        values = values.clip(min=float(oracle_values(fmt)[0]))
    import gfloat

    info = gfloat_info(fmt)
    codes = [gfloat.encode_float(info, gfloat.round_float(info, float(v))) for v in values]
    return torch.from_numpy(np.array(codes, dtype=every_code(fmt).dtype))


@functools.cache
def encoding_case(fmt, dtype):
    """Every 16-bit number; in fp32, every value and midpoint with both its neighbours."""
    if dtype == torch.float32:
        grid = oracle_values(fmt)[oracle_values(fmt).isfinite()].double().unique()
        points = torch.cat([grid, (grid[1:] + grid[:-1]) / 2]).float()
        above, below = (points.nextafter(torch.tensor(end)) for end in (torch.inf, -torch.inf))
        x = torch.cat([points, above, below, torch.tensor([-0.0, 3e38, torch.inf, -torch.inf])])
    else:
        x = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    x = x[~x.isnan() if fmt.signed else x > 0]
    return x, oracle_codes(x, fmt)


@every_format
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_code_decodes_as_in_the_oracle(path, fmt, dtype):
    values = decode(torch.from_numpy(every_code(fmt)), fmt, dtype=dtype)
    assert_same_bits(values, oracle_values(fmt).to(dtype))


@every_format
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_input_and_midpoint_encodes_as_in_the_oracle(path, fmt, dtype):
    x, expected = encoding_case(fmt, dtype)
    assert_same_bits(encode(x, fmt), expected)


@every_format
def test_limits_are_those_of_the_oracle(fmt):
    values = oracle_values(fmt)
    positive = values[values.isfinite() & (values > 0)]
    assert (fmt.min_subnormal, fmt.max) == (positive.min(), positive.max())
    assert fmt.min_normal == positive[(1 << fmt.mantissa_bits) - 1]


@every_format
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_nan_stays_nan_or_is_refused(path, fmt, dtype):
    x = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    if fmt.specials == "none":
        with pytest.raises(ValueError, match=f"holds {int(x.isnan().sum())} NaN values"):
            encode(x, fmt)
    else:
        no_number = x.isnan() if fmt.signed else ~(x > 0)
        assert torch.equal(oracle_values(fmt)[encode(x, fmt).long()].isnan(), no_number)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (17, 3), (2, 70001)])
def test_any_shape_and_stride(path, shape):
    x = torch.randn(*shape, 2)[..., 0]
    codes = encode(x, E4M3)
    assert_same_bits(codes, x.to(torch.float8_e4m3fn).view(torch.uint8).contiguous())
    assert_same_bits(decode(codes.t(), E4M3), x.to(torch.float8_e4m3fn).float().t().contiguous())


@pytest.mark.parametrize("fmt", [E2M1, E4M7], ids=str)
def test_a_code_too_large_for_the_format_is_refused(path, fmt):
    codes = every_code(fmt)
    codes[-1] += 1
    with pytest.raises(ValueError, match=f"holds {1 << fmt.bits}"):
        decode(torch.from_numpy(codes), fmt)


def test_wrong_types_are_named():
    with pytest.raises(TypeError, match=r"not torch\.float64"):
        encode(torch.ones(1, dtype=torch.float64), E4M3)
    with pytest.raises(TypeError, match=r"must be torch\.uint8"):
        decode(torch.ones(1, dtype=torch.int64), E4M3)
    with pytest.raises(TypeError, match="must be a FloatFormat"):
        encode(torch.ones(1), "e4m3")


@pytest.mark.parametrize("fields", [(1, 2), (5, 2), (4, 0), (4, 11), (4, 3, "inf"), (8, 0)])
def test_a_format_that_fp16_cannot_hold_is_refused(fields):
    with pytest.raises(ValueError, match="FloatFormat"):
        FloatFormat(*fields)
