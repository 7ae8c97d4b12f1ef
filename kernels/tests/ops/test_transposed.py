"""The GPU's bf16 route for the input gradient, which torch has no CPU kernel for."""

import pytest
import torch
from samples import NAMED, assert_within_bound, weights
from torch._subclasses import FakeTensorMode

from fewbits.kernels import dequantize_blocks, quantize_blocks
from fewbits.kernels._backends import reference
from fewbits.kernels._ops import transposed

pytestmark = pytest.mark.skipif(not transposed._HAS_FP32_OUTPUT, reason="needs torch 2.8")


@pytest.mark.parametrize("scheme", NAMED, ids=str)
def test_tensor_cores_get_only_weights_that_are_exact_in_bf16(scheme, monkeypatch):
    matmuls, mm = [], torch.mm

    def wide_sums(a, b, out_dtype):
        with FakeTensorMode():  # torch checks the call as it would for a GPU
            fakes = [
                torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda")
                for t in (a, b)
            ]
            assert mm(*fakes, out_dtype=out_dtype).dtype == torch.float32
        matmuls.append((a.dtype, b.dtype))
        return a.to(out_dtype) @ b.to(out_dtype)

    monkeypatch.setattr(torch, "mm", wide_sums)
    monkeypatch.setattr(transposed, "cuda", reference)
    monkeypatch.setattr(transposed, "_CPU_PIECE", 30 * 96)
    (packed, _), x = quantize_blocks(weights(70, 96), scheme), weights(5, 70, dtype=torch.bfloat16)
    sums = transposed.transposed_matmul(reference, x, packed)
    assert_within_bound(sums, x.float(), dequantize_blocks(packed).T)
    assert matmuls == [(x.dtype, x.dtype)] * (0 if scheme.scale is torch.float32 else 3)


def test_an_fp32_gradient_is_not_given_to_the_bf16_matmul(monkeypatch):
    monkeypatch.setattr(transposed, "cuda", reference)
    monkeypatch.delattr(torch, "mm")
    (packed, _), x = quantize_blocks(weights(70, 96), NAMED[0]), weights(5, 70)
    result = transposed.transposed_matmul(reference, x, packed)
    assert_within_bound(result, x, dequantize_blocks(packed).T)
