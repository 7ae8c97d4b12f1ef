"""The reference linear keeps fp32's accuracy when torch is allowed TF32 or bf16 matmuls."""

import pytest
import torch
import torch.nn.functional as F
from samples import NAMED, assert_within_bound, weights

from fewbits.kernels import backend, dequantize_blocks, packed_linear, quantize_blocks
from fewbits.kernels._backends.reference.quantization import matmul_dtype


def through_the_newer_setting():
    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this torch has no fp32_precision")
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"


@pytest.fixture(params=["high", "medium", "fp32_precision"])
def lowered_precision(request):
    if request.param == "fp32_precision":
        through_the_newer_setting()
    else:
        torch.set_float32_matmul_precision(request.param)
    yield
    torch.set_float32_matmul_precision("highest")


def check_the_reference(device):
    x, bias = weights(64, 256), weights(128, dtype=torch.bfloat16)
    with backend("reference"):
        packed, _ = quantize_blocks(weights(128, 256, seed=1).to(device), NAMED[0])
        out = packed_linear(x.to(device), packed, bias.to(device))
        assert_within_bound(out.cpu(), x, dequantize_blocks(packed).cpu(), bias)


def test_the_reference_is_within_the_bound(lowered_precision, device):
    check_the_reference(device)


def test_it_is_also_on_a_processor_that_pretends_to_have_tf32(lowered_precision, monkeypatch):
    def tf32(t):
        return (t.view(torch.int32) >> 13 << 13).view(t.dtype) if t.dtype == torch.float32 else t

    linear = F.linear
    monkeypatch.setattr(F, "linear", lambda x, weight, bias: linear(tf32(x), tf32(weight), bias))
    check_the_reference("cpu")


def test_a_gpu_notices_the_setting_too(lowered_precision):
    assert matmul_dtype(torch.device("cuda")) == torch.float64


@pytest.mark.parametrize("kind", ["cpu", "cuda", "mps"])
def test_by_default_it_stays_in_fp32(kind):
    assert matmul_dtype(torch.device(kind)) == torch.float32


def test_the_input_gradient_is_summed_in_fp64_too(lowered_precision, monkeypatch):
    dtypes, addmm_ = set(), torch.Tensor.addmm_
    monkeypatch.setattr(
        torch.Tensor, "addmm_", lambda sums, *args: dtypes.add(sums.dtype) or addmm_(sums, *args)
    )
    with backend("reference"):
        packed, _ = quantize_blocks(weights(128, 256, seed=1), NAMED[0])
        out = packed_linear(x := weights(64, 128), packed, transposed=True)
        assert_within_bound(out, x, dequantize_blocks(packed).T, None)
    assert dtypes == {torch.float64}
