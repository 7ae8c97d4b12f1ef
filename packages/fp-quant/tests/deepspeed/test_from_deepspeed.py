"""The fixture was packed and unpacked by DeepSpeed 0.20.3's kernel source, compiled for a CPU."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from fewbits.fp_quant import QuantizationConfig, from_deepspeed

FIXTURE = Path(__file__).parents[1] / "fixtures" / "packed-by-deepspeed.safetensors"


@pytest.mark.parametrize(("bits", "mantissa"), [(4, 1), (6, 2), (8, 3), (8, 2), (12, 7)])
def test_the_values_are_deepspeeds_own(bits, mantissa, device):
    stored = safetensors.torch.load_file(FIXTURE, str(device))
    data, values = (stored[f"{bits}-{mantissa}.{part}"] for part in ("packed", "values"))
    weight = from_deepspeed(data.flatten(), (2, 4, 48), QuantizationConfig(bits, mantissa, 64))
    data.zero_()
    assert torch.equal(weight.dequantize(), values.view(2, 4, 48))
    columns = F.linear(torch.eye(48, device=device), weight[1])
    assert torch.equal(columns.T.bfloat16(), values[4:])


@pytest.mark.parametrize(("mantissa", "largest"), [(3, 480), (2, 114688)])
def test_every_8_bit_code_is_a_number(mantissa, largest):
    codes, bias = torch.arange(256), (1 << (6 - mantissa)) - 1
    exponent, fraction = (codes & 127) >> mantissa, codes % (1 << mantissa) / (1 << mantissa)
    expected = (fraction + (exponent > 0)) * 2.0 ** (exponent.clamp(min=1) - bias)
    data = torch.cat([codes.byte(), torch.ones(1).view(torch.uint8)])
    values = from_deepspeed(data, (256,), QuantizationConfig(8, mantissa, 256)).float().dequantize()
    assert torch.equal(values, torch.where(codes < 128, expected, -expected))
    assert values.max() == largest


@pytest.mark.parametrize(
    ("shape", "fill", "cause"),
    [((2, 512), 0, "packs to 1032"), ((128, 4), 0, "multiples of 8"), ((512,), 255, "not finite")],
)
def test_bytes_that_do_not_fit_are_refused(shape, fill, cause):
    with pytest.raises(ValueError, match=cause):
        from_deepspeed(torch.full((516,), fill, dtype=torch.uint8), shape)
