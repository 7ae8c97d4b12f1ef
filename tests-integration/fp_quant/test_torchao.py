"""Our bytes against torchao's, which follows the same published rules."""

import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

from fewbits.fp_quant import quantize


@pytest.fixture
def weight():
    torch.manual_seed(0)
    return torch.randn(64, 256) * torch.randn(64, 1).exp()


@pytest.mark.parametrize(
    ("scheme", "element"), [("mxfp4", torch.float4_e2m1fn_x2), ("mxfp8", torch.float8_e4m3fn)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mx_bytes_are_the_same(weight, scheme, element, dtype):
    ours, theirs = quantize(weight.to(dtype), scheme), MXTensor.to_mx(weight.to(dtype), element, 32)
    assert torch.equal(ours.packed.codes, theirs.qdata.view(torch.uint8))
    assert torch.equal(ours.packed.scales, theirs.scale.view(torch.uint8))
    assert torch.equal(ours.dequantize(), theirs.dequantize(dtype))


def test_nvfp4_bytes_are_the_same(weight):
    ours = quantize(weight, "nvfp4")
    theirs = NVFP4Tensor.to_nvfp4(weight, 16, weight.abs().max() / (448 * 6))
    assert torch.equal(ours.packed.codes, theirs.qdata.view(torch.uint8))
    assert torch.equal(ours.packed.scales, theirs.scale.view(torch.uint8))
    # torchao multiplies by the reciprocal of our global scale.
    torch.testing.assert_close(ours.dequantize(), theirs.dequantize(), rtol=2**-21, atol=0)
