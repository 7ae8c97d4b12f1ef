"""Whole transformers and PEFT models that the first release pickled. Never rewrite the fixture."""

from pathlib import Path

import peft
import pytest
import torch
from tiny_models import quantized

from fewbits.fp_quant.hf import FewbitsConfig, save_pretrained

FIXTURE = Path(__file__).parents[1] / "fixtures" / "transformers-models-v1.pt"


@pytest.fixture
def stored():
    pytest.importorskip("kernels", reason="transformers 5.27 put objects of it into the pickle")
    return torch.load(FIXTURE, weights_only=False)


def assert_answers_as_then(model, stored, name):
    torch.testing.assert_close(model(stored["tokens"]).logits, stored["logits"][name])


def test_a_config_opens(stored):
    expected = FewbitsConfig({"q_proj": "fp8", "*": "nvfp4"}, skip="o_proj")
    assert stored["config"].to_dict() == expected.to_dict()


@pytest.mark.parametrize("route", ["quantize_model", "FewbitsConfig", "folder"])
def test_a_quantized_model_answers_and_saves(route, stored, tmp_path):
    model = stored["models"][route]
    assert_answers_as_then(model, stored, route)
    if route == "quantize_model":  # the first release had no other way to save it
        save_pretrained(model, tmp_path)
    else:
        model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert quantized(loaded).keys() == quantized(model).keys() != set()
    assert_answers_as_then(loaded, stored, route)


def test_a_peft_model_saves_its_adapter_and_merges(stored, tmp_path):
    model, base = stored["models"]["peft"], stored["models"]["folder"]
    assert_answers_as_then(model, stored, "peft")
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_answers_as_then(loaded, stored, "peft")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = type(base).from_pretrained(tmp_path / "merged")
    assert len(quantized(merged)) == 5
    assert_answers_as_then(merged, stored, "peft")
