"""Whole objects that the first release pickled keep working. The fixture is never rewritten."""

import importlib.util
import pickle
from pathlib import Path

import pytest
import torch

from fewbits.fp_quant import LoRAConfig, QuantizationConfig, Report, dequantize_model, quantize
from fewbits.fp_quant._old_names import OLD_NAMES

FIXTURE = Path(__file__).parent / "fixtures" / "objects-v1.pt"


@pytest.fixture
def stored():
    return torch.load(FIXTURE, weights_only=False)


def test_a_quantized_model_answers_and_remembers_which_weights_were_frozen(stored):
    model = stored["model"]
    torch.testing.assert_close(model(stored["input"]), stored["outputs"]["model"])
    dequantize_model(model)
    assert (model[0].weight.requires_grad, model[2].weight.requires_grad) == (True, False)


def test_a_report_prints_as_it_did(stored):
    assert type(stored["report"]) is Report
    assert repr(stored["report"]) == stored["report_text"]


def test_the_deepspeed_classes_work(stored):
    assert stored["quantization_config"] == QuantizationConfig(6, group_size=16)
    assert stored["lora_config"] == LoRAConfig(lora_r=2)
    for name in "quantized_linear", "optimized_linear":
        output = stored[name](stored["input"].bfloat16())
        torch.testing.assert_close(output, stored["outputs"][name])
    values = stored["quantizer"].dequantize(stored["packed"])
    assert torch.equal(values, stored["outputs"]["quantizer"])


@pytest.mark.parametrize("place", OLD_NAMES)
def test_every_old_name_is_found(place):
    if place.startswith("hf.") and not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    module, name = place.split(":")
    assert pickle.loads(f"cfewbits.fp_quant.{module}\n{name}\n.".encode()).__name__ == name


def test_a_tensor_is_pickled_under_the_name_that_the_first_release_reads():
    data = pickle.dumps(quantize(torch.ones(2, 16), "nvfp4"), protocol=2)
    assert b"cfewbits.fp_quant._tensor\n_unpickle\n" in data
    assert data.count(b"fewbits") == 1
