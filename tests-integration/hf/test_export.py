"""What a compressed-tensors export holds and says. tests-engines tries it in vLLM itself."""

import json
import warnings

import pytest
import safetensors.torch
import torch
import transformers as hf
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.utils.match import match_name
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import TOKENS, assert_same_bits, build, quantized, saved

from fewbits.fp_quant import quantize_model
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant._io.folder.layer_patterns import patterns_for, towers_among
from fewbits.fp_quant._weights.choices import Choice
from fewbits.fp_quant.hf import load_pretrained, save_pretrained
from fewbits.scaling_meta import convert as convert_to_fp8

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 2}
CALIBRATED = "--calibrate=text --windows=2"


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    """Writes the folder "out", and returns the command's warnings and errors."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("Pack my box with five dozen liquor jugs. " * 5)

    def run(options="", kind="untied", code=0, source="plain"):
        if kind:
            saved(kind, source, **WIDE)
        capsys.readouterr()
        arguments = source, "out", "--format=compressed-tensors", "--quiet", *options.split()
        assert main(["convert", *arguments]) == code
        return capsys.readouterr().err

    return run


def config_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("options", "preset"),
    [
        (f"--activations=nvfp4 {CALIBRATED}", "NVFP4"),
        ("--scheme=fp8 --activations=fp8", "FP8_DYNAMIC"),
        ("--scheme=fp8-block --activations=fp8-block", "FP8_BLOCK"),
        ("--scheme=mxfp4 --activations=mxfp4", "MXFP4"),
        ("--scheme=mxfp6 --activations=mxfp8", "MXFP6A8"),
        ("--scheme=mxfp8 --activations=mxfp8", "MXFP8"),
    ],
)
@torch.no_grad()
def test_each_layer_computes_what_the_library_does(options, preset, export, tmp_path):
    assert export(options) == ""
    (group,) = QuantizationConfig.model_validate(config_in(tmp_path / "out")).config_groups.values()
    wanted = preset_name_to_scheme(preset, ["Linear"])
    for field in "num_bits", "type", "strategy", "group_size", "dynamic", "block_structure":
        for side in "weights", "input_activations":
            assert getattr(getattr(group, side), field) == getattr(getattr(wanted, side), field)
    ours, theirs = load_pretrained("out"), hf.AutoModelForCausalLM.from_pretrained("out")
    theirs.hf_quantizer.compressor.decompress_model(theirs)
    assert len(quantized(ours)) == 7
    for name, weight in quantized(ours).items():
        mine, other = (
            model.get_submodule(name.removesuffix(".weight")) for model in (ours, theirs)
        )
        # It decompresses FP4 and FP6 through bf16, which is no part of the activations' rule.
        torch.testing.assert_close(other.weight.float(), weight.dequantize(), rtol=2**-7, atol=0)
        other.weight.data = weight.dequantize()
        x = torch.randn(1, 5, weight.shape[1], generator=torch.Generator().manual_seed(0))
        torch.testing.assert_close(mine(x), other(x))
        assert not torch.allclose(mine(x), x @ weight.dequantize().T, atol=1e-4)


@pytest.mark.parametrize("kind", ["untied", "mixtral"])
@pytest.mark.parametrize(("scheme", "activations"), [("nvfp4", "nvfp4"), ("fp8", "fp8")])
@pytest.mark.filterwarnings("ignore:transformers 5.27")
def test_a_calibrated_model_comes_back_as_it_was(kind, scheme, activations, tmp_path):
    model = build(kind, **WIDE)
    options = {"activations": activations, "share_scales": True, "calibration": [TOKENS]}
    quantize_model(model, scheme, progress=False, **options)
    save_pretrained(model, tmp_path / "out", format="compressed-tensors")
    with torch.no_grad():
        assert torch.equal(load_pretrained(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)


def test_the_command_shares_scales_as_quantize_model_does(export):
    export()
    expected = load_pretrained("plain")
    quantize_model(expected, "nvfp4", share_scales=True, progress=False)
    assert_same_bits(load_pretrained("out"), expected)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("untied", "--scheme=fp8-block", "Use --activations fp8-block"),
        ("mixtral", "--scheme=fp8", "Use --activations fp8."),
        ("mixtral", "--scheme=mxfp6", "Use --scheme fp8 --activations fp8"),
        ("untied", "--skip=q_proj", "self_attn.q_proj.weight', 'model.layers.0.self_attn.k_proj"),
        ("mixtral", "--scheme=mxfp4 --skip=down_proj", "experts.gate_up_proj', "),
    ],
)
def test_what_vllm_refuses_is_said_before_any_work(
    kind, options, words, export, monkeypatch, capsys
):
    said, original = [], Choice.quantize

    def quantize(*arguments):
        said.append(capsys.readouterr().err)
        return original(*arguments)

    monkeypatch.setattr(Choice, "quantize", quantize)
    export(options, kind)
    assert words in said[0]
    assert "".join(said).count("warning") == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [("--activations=nvfp4", "--calibrate FILE"), ("--activations=int8", "rounds differently")],
)
def test_activations_that_the_format_cannot_hold_are_refused(options, cause, export, tmp_path):
    assert cause in export(options, code=1)
    assert not (tmp_path / "out").exists()


def test_a_quantized_source_is_checked_too(export):
    saved("llama", "plain")
    assert main(["convert", "plain", "ours", "--quiet"]) == 0
    assert "share_scales=True" in export(kind=None, source="ours")


def test_a_quantized_output_layer_is_a_target_by_name(export, tmp_path):
    export("--scheme=nvfp4 --scheme=lm_head=nvfp4")
    (group,) = config_in(tmp_path / "out")["config_groups"].values()
    for name in "lm_head", "language_model.lm_head":
        assert any(match_name(name, target) for target in group["targets"])


def test_no_target_matches_the_embedding(export, tmp_path):
    export("--scheme=nvfp4 --scheme=lm_head=fp8")
    for group in config_in(tmp_path / "out")["config_groups"].values():
        assert not any(match_name("model.embed_tokens", target) for target in group["targets"])


def test_the_scales_of_fp8_training_are_left_out(export, tmp_path):
    model = build("llama")
    names = set(model.state_dict())
    convert_to_fp8(model, "delayed")
    model.save_pretrained("trained")
    assert "Left out" in export("--scheme=fp8", kind=None, source="trained")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert set(load_pretrained("out").state_dict()) == names
    entries = safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")
    assert not any("scaling" in name for name in entries)


LAYERS = st.tuples(
    st.sampled_from(["model.layers", "tower.encoder.layers", "model.tower.blocks"]),
    st.sampled_from(["0", "1", "11"]),
    st.sampled_from(["attn.q", "self_attn.q", "mlp.gate", "mlp.gate_proj", "mlp.experts.0.up"]),
).map(".".join)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(LAYERS, st.booleans()))
def test_patterns_match_their_layers_under_any_prefix_and_no_others(chosen):
    sides = [n for n in chosen if chosen[n]], [n for n in chosen if not chosen[n]]
    patterns = patterns_for(*sides) + towers_among(*sides)
    for name, is_chosen in chosen.items():
        for seen in name, f"language_model.{name}":
            assert any(match_name(seen, pattern) for pattern in patterns) == is_chosen
