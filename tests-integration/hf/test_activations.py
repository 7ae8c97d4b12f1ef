"""activations= through transformers' loading and saving, PEFT and the command."""

import json
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from tiny_models import TOKENS, assert_same_bits, build, logits, quantized, saved

from fewbits.fp_quant import quantize_model, set_activations
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant.hf import FewbitsConfig, fast_decoding, load_pretrained

FIXTURES = Path(__file__).parents[2] / "packages" / "fp-quant" / "tests" / "fixtures"


def packed(kind, activations):
    model = build(kind)
    quantize_model(model, "nvfp4", activations=activations, progress=False)
    return model


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_every_way_to_quantize_gives_the_same_model(kind, tmp_path, capsys):
    plain, expected = tmp_path / "plain", packed(kind, "int8")
    architecture = saved(kind, plain)
    assert not torch.equal(logits(expected), logits(packed(kind, None)))
    assert_same_bits(set_activations(packed(kind, "fp8"), "int8"), expected)
    config = FewbitsConfig("nvfp4", activations="int8")
    assert_same_bits(architecture.from_pretrained(plain, quantization_config=config), expected)

    expected.save_pretrained(tmp_path / "saved")
    for source, out, *options in (
        ("plain", "converted", "--activations=int8"),
        ("plain", "exact"),
        ("exact", "changed", "--activations=int8"),
    ):
        assert main(["convert", str(tmp_path / source), str(tmp_path / out), *options]) == 0
    for folder in (tmp_path / name for name in ("saved", "converted", "changed")):
        assert (settings(folder)["version"], settings(folder)["activations"]) == (2, "int8")
        assert_same_bits(architecture.from_pretrained(folder), expected)
    assert_same_bits(load_pretrained(folder), expected)
    assert main(["inspect", str(folder)]) == 0
    assert "nvfp4, int8 inputs" in capsys.readouterr().out


def test_a_version_2_folder_opens_and_is_saved_with_the_activations_that_it_has_now(tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(FIXTURES / "folder-v2")
    values = safetensors.torch.load_file(FIXTURES / "folder-v2-values.safetensors")
    assert all(torch.equal(model.state_dict()[name], value) for name, value in values.items())
    assert [weight.activations for weight in quantized(model).values()] == ["int8"] * 6
    set_activations(model, None).save_pretrained(tmp_path)
    assert "activations" not in settings(tmp_path)
    assert not any(weight.activations for weight in quantized(load_pretrained(tmp_path)).values())


@torch.no_grad()
def test_exact_fast_decoding_rounds_inputs_and_notices_a_change():
    def scores():
        options = {"output_scores": True, "return_dict_in_generate": True, "min_new_tokens": 3}
        return torch.cat(model.generate(TOKENS[:1], max_new_tokens=3, **options).scores)

    model, expected = packed("llama", None), {}
    for activations in "int8", None, "mxfp4":
        set_activations(model, activations)
        expected[activations] = scores()
    with fast_decoding(model) as layers:
        for activations, wanted in expected.items():
            set_activations(model, activations)
            assert torch.equal(scores(), wanted)
    assert layers == 1


def test_an_initialization_that_quantizes_the_base_again_keeps_its_activations():
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa")
    model = peft.get_peft_model(packed("llama", "int8"), config)
    assert [weight.activations for weight in quantized(model).values()] == ["int8"] * 7
