"""Moving packed rows, against the same moves on their values."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fewbits.fp_quant import quantize
from fewbits.fp_quant._tensor.rows import join_rows, take_rows
from fewbits.kernels import dequantize_blocks

SCHEMES = [
    "nvfp4",
    "mxfp4",
    "mxfp6",
    "fp8",
    "fp8-tensor",
    "e4m3-nan:4x16:fp32",
    "e2m1:3x8:e4m3-nan",
]


@settings(max_examples=60)
@given(st.sampled_from(SCHEMES), st.lists(st.integers(1, 9), min_size=1, max_size=3), st.data())
def test_any_choice_of_rows_keeps_their_values(scheme, heights, data):
    parts = [quantize(torch.randn(height, 40) * height, scheme).packed for height in heights]
    values = torch.cat([dequantize_blocks(part) for part in parts])
    chosen = data.draw(st.lists(st.integers(0, len(values) - 1), min_size=1, max_size=12))
    for rows in torch.tensor(chosen), torch.arange(len(values)):
        taken = take_rows(parts, rows)
        taken.validate()
        assert torch.equal(dequantize_blocks(taken), values[rows])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_parts_cut_between_blocks_join_to_the_original(scheme, device):
    whole = quantize(torch.randn(24, 40, device=device), scheme).packed
    joined = join_rows([whole.slice_rows(0, 12), whole.slice_rows(12, 24)])
    assert joined.scheme == whole.scheme
    assert torch.equal(joined.codes, whole.codes)
    assert torch.equal(joined.scales, whole.scales)


def test_rows_of_different_formats_are_not_joined():
    with pytest.raises(ValueError, match="mxfp4 with 32 columns, nvfp4"):
        join_rows([quantize(torch.ones(2, 32), scheme).packed for scheme in ("nvfp4", "mxfp4")])
