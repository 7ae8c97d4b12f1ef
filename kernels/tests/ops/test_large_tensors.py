"""Indexes past 2^31. Inputs are zero pages that are never written, except at their very end."""

import os

import numpy as np
import pytest
import torch

from fewbits.kernels import (
    E4M3,
    Scheme,
    cast_fp8,
    decode,
    dequantize_blocks,
    encode,
    packed_linear,
    quantize_blocks,
)

MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
pytestmark = pytest.mark.skipif(MEMORY < 12 << 30, reason="needs 12 GiB of memory")
SIZE = (1 << 31) + (1 << 16)
TAIL = torch.tensor([6.0, -3.0, 0.5, 1.5], dtype=torch.bfloat16)


@pytest.fixture
def x(device, request):
    if device.type == "cpu":
        request.getfixturevalue("library")
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[1] < 14 << 30:
        pytest.skip("needs 14 GiB of GPU memory")
    x = torch.from_numpy(np.zeros(SIZE, np.int16)).view(torch.bfloat16).to(device)
    x[-4:] = TAIL
    return x


def assert_only_the_tail(values):
    assert torch.equal(values.view(-1)[-4:].cpu(), TAIL)
    assert not values.view(-1)[:-4].view(torch.int64).any()


def test_encode_and_decode(x):
    assert_only_the_tail(decode(encode(x, E4M3), E4M3, dtype=torch.bfloat16))


def test_one_long_row(x):
    packed, _ = quantize_blocks(x[None], Scheme.parse("nvfp4"))
    assert_only_the_tail(dequantize_blocks(packed, dtype=torch.bfloat16))


def test_many_rows_with_more_than_2_to_the_31_bytes_of_codes(x):
    packed, _ = quantize_blocks(x.view(-1, 1 << 14), Scheme.parse("mxfp8"))
    assert_only_the_tail(dequantize_blocks(packed, dtype=torch.bfloat16))
    for batch, dtype in (1, torch.float32), (2, torch.float32), (1, torch.bfloat16):
        out = packed_linear(x.new_ones(batch, 1 << 14, dtype=dtype), packed)
        assert (out[:, -1] == 5).all()
        assert not out[:, :-1].any()


def test_a_training_cast(x):
    matrix = x.view(-1, 1 << 14)
    straight, transposed, _ = cast_fp8(matrix, Scheme.parse("mxfp8"), transposed=True)
    last_row = straight.slice_rows(straight.rows - 1, straight.rows)
    last_columns = transposed.slice_rows(transposed.rows - 4, transposed.rows)
    assert_only_the_tail(dequantize_blocks(last_row, dtype=torch.bfloat16))
    assert torch.equal(dequantize_blocks(last_columns)[:, -1].cpu(), TAIL.float())
