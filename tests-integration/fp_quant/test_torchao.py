"""Our bytes against torchao's, which follows the same published rules."""

import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, nvfp4_quantize

from fewbits.fp_quant import quantize
from fewbits.kernels import Scheme, backend, cast_fp4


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


@pytest.mark.parametrize("name", ["reference", "cpu"])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_fp4_training_casts_are_the_same(name, transposed):
    torch.manual_seed(0)
    x = torch.randn(64, 96) * torch.randn(64, 96).exp()
    lines = x.T.contiguous() if transposed else x
    with backend(name):
        nv, mx = (cast_fp4(x, Scheme.parse(s), transposed=transposed) for s in ("nvfp4", "mxfp4"))
    scales, codes = nvfp4_quantize(lines, 16, x.abs().max() / 2688)
    assert nv.global_scale == torch.tensor(2688.0) / x.abs().max()
    assert torch.equal(nv.scales, scales.view(torch.uint8))
    assert torch.equal(nv.codes, codes)
    scales, codes = to_mx(lines, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL)
    assert torch.equal(mx.scales, scales.view(torch.uint8))
    assert torch.equal(mx.codes, codes.view(torch.uint8))
