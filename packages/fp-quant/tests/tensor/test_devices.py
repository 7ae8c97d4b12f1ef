"""Quantized tensors and models on each device, against their twins on the CPU."""

import copy

import pytest
import torch
from models import SCHEMES, TOKENS, TinyLM, packed_bytes, quantized_names

from fewbits.fp_quant import (
    FP_Quantize,
    QuantizationConfig,
    QuantizedLinear,
    QuantizedParameter,
    dequantize_model,
    load,
    quantize,
    quantize_model,
    save,
)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_tensor_has_the_same_bytes_wherever_it_is_quantized(device, scheme):
    x = torch.randn(3, 50, 200, dtype=torch.bfloat16)
    here, there = (
        quantize(x, scheme, scales="search"),
        quantize(x.to(device), scheme, scales="search"),
    )
    assert there.device == there.dequantize().device == device
    assert packed_bytes(there.cpu()) == packed_bytes(here)
    assert torch.equal(here.to(device).dequantize().cpu(), here.dequantize())


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp6", "fp8-block"])
@pytest.mark.parametrize("moved", ["before", "after"])
def test_a_model_runs_and_trains_like_its_twin(device, scheme, moved):
    model = TinyLM().to(device if moved == "before" else "cpu")
    quantize_model(model, scheme)
    twin = dequantize_model(copy.deepcopy(model).cpu())
    model.to(device)
    assert len(quantized_names(model)) == 3
    assert model.layers[3].weight is model.layers[0].weight
    results = []
    for each, tokens in (model, TOKENS.to(device)), (twin, TOKENS):
        out = each(tokens)
        results.append([out.cpu(), torch.autograd.grad(out.sum(), each.embed.weight)[0].cpu()])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_file_is_the_same_from_any_device_and_loads_onto_any(device, tmp_path):
    model = TinyLM()
    there = copy.deepcopy(model).to(device)
    for each, name in (model, "here"), (there, "there"):
        quantize_model(each, "nvfp4")
        save(each, tmp_path / name)
    assert (tmp_path / "here").read_bytes() == (tmp_path / "there").read_bytes()
    loaded = load(TinyLM().to(device), tmp_path / "here")
    assert torch.equal(loaded(TOKENS.to(device)), there(TOKENS.to(device)))


def test_a_model_compiles_and_follows_autocast(device):
    model, tokens = TinyLM().to(device), TOKENS.to(device)
    quantize_model(model, "mxfp4")
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(tokens), model(tokens))
    with torch.autocast(device.type, torch.bfloat16):
        assert model.out(torch.ones(41, device=device)).dtype == torch.bfloat16


def test_a_non_finite_weight_is_refused(device):
    with pytest.raises(ValueError, match="1 NaN"):
        quantize(torch.tensor([1, torch.nan], device=device), "nvfp4")


@pytest.mark.parametrize("q_bits", [4, 6, 8, 12])
def test_deepspeeds_classes_pack_on_the_compute_device(device, q_bits, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: device)
    config, x = QuantizationConfig(q_bits), torch.randn(4, 256, dtype=torch.bfloat16)
    parameter = QuantizedParameter(x, quantization_config=config).to(device)
    assert (parameter.dtype, parameter.device) == (torch.uint8, device)
    expected = quantize(x.view(2, 512), parameter_scheme(q_bits)).dequantize().view(4, 256)
    assert torch.equal(parameter.dequantized().cpu(), expected)
    quantizer = FP_Quantize(config)
    values = quantizer.dequantize(quantizer.quantize(x.to(device), q_bits=q_bits), q_bits=q_bits)
    assert torch.equal(values.cpu(), expected)
    layer = QuantizedLinear(256, 8, quantization_config=config).to(device)
    exact = x.double() @ layer.weight.dequantized().double().cpu().T
    torch.testing.assert_close(layer(x.to(device)).double().cpu(), exact, atol=0.02, rtol=0.02)


def parameter_scheme(q_bits):
    element = {4: "e2m1", 6: "e3m2", 8: "e4m3-nan", 12: "e4m7"}[q_bits]
    return f"{element}:1x512:fp32"
