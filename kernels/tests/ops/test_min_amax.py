"""quantize_blocks(min_amax=...), against a matrix that really holds that magnitude."""

import math

import pytest
import torch
from samples import DTYPES, assert_same_bits, assert_same_packed, weights

from fewbits.kernels import E2M1, E4M3, E8M0, Scheme, backend, encode, quantize_blocks

NVFP4, FP8_TENSOR = Scheme.parse("nvfp4"), Scheme.parse("fp8-tensor")
# The last shapes are blocks that a GPU splits into parts, and that a CPU's threads share.
CASES = [
    (NVFP4, (1, 16)),
    (NVFP4, (5, 70)),
    (FP8_TENSOR, (1, 3)),
    (FP8_TENSOR, (5, 70)),
    (Scheme(E2M1, (None, None), E8M0), (70, 64)),
    (FP8_TENSOR, (300, 900)),
    (Scheme(E2M1, (1, None), E4M3), (1, 140_000)),
]


@pytest.mark.parametrize(("scheme", "shape"), CASES, ids=str)
def test_it_gives_the_rows_of_a_matrix_that_holds_the_amax(path, scheme, shape):
    for dtype in DTYPES[:2]:
        x = weights(*shape, dtype=dtype)
        with backend("reference"):
            whole, _ = quantize_blocks(torch.cat([x, torch.full_like(x[:1], 1000)]), scheme)
        packed, amax = quantize_blocks(x, scheme, min_amax=1000)
        assert_same_packed(packed, whole.slice_rows(0, len(x)))
        assert amax == 1000


@pytest.mark.parametrize("scheme", [NVFP4, FP8_TENSOR], ids=str)
@pytest.mark.parametrize("top", [100.0, math.inf, math.nan])
def test_a_larger_magnitude_in_the_matrix_wins(path, scheme, top):
    x = weights(5, 70)
    x[3, 3] = top
    expected = quantize_blocks(x, scheme)
    for min_amax in 2.0, -0.0:
        packed, amax = quantize_blocks(x, scheme, min_amax=min_amax)
        assert_same_packed(packed, expected[0])
        assert_same_bits(amax, expected[1])


def test_the_formats_largest_value_packs_elements_unscaled(path):
    x, scheme = weights(3, 40) / 100, Scheme(E4M3, (None, None), E8M0)
    assert_same_bits(quantize_blocks(x, scheme, min_amax=E4M3.max)[0].codes, encode(x, E4M3))


@pytest.mark.parametrize("min_amax", [-1.0, math.nan, math.inf, 1e39])
def test_an_impossible_amax_is_refused(min_amax):
    with pytest.raises(ValueError, match="min_amax must be 0 or more and finite"):
        quantize_blocks(weights(2, 16), NVFP4, min_amax=min_amax)


@pytest.mark.parametrize("name", ["mxfp4", "fp8", "fp8-block"])
def test_a_scheme_with_no_scale_for_the_whole_matrix_is_refused(name):
    with pytest.raises(ValueError, match=f"which {name} does not have"):
        quantize_blocks(weights(2, 16), Scheme.parse(name), min_amax=1.0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_traces(dynamic, device):
    def global_scale(x, min_amax):
        return quantize_blocks(x, NVFP4, min_amax=min_amax)[0].global_scale

    torch.compiler.reset()
    compiled = torch.compile(global_scale, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for min_amax in 64.0, 128.0:
        assert compiled(weights(2, 16).to(device), min_amax) == E2M1.max * E4M3.max / min_amax
