"""compressed-tensors and DeepSeek's FP8, against that library and transformers' own loaders."""

import json

import pytest
import safetensors.torch
import torch
import transformers as hf
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
)
from tiny_models import assert_same_bits, build, logits, quantized, saved

from fewbits.fp_quant import dequantize_model, quantize, quantize_model
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant.hf import load_pretrained, save_pretrained
from fewbits.fp_quant.hf._rearranging import on_packed_rows

SCHEMES = ["nvfp4", "mxfp4", "fp8", "fp8-tensor", "fp8-block"]
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 2}
LAYER = "model.layers.0."


def convert(source, out, *options):
    return main(["convert", str(source), str(out), "--quiet", *options])


def export(tmp_path, *options, kind="llama", **changes):
    saved(kind, tmp_path / "plain", torch.bfloat16, **changes)
    assert (
        convert(tmp_path / "plain", tmp_path / "out", "--format=compressed-tensors", *options) == 0
    )
    return tmp_path / "out"


def entries_of(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | changes
    (folder / "config.json").write_text(json.dumps(config))


def loaded_by_the_library(folder):
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    logits(model)  # it decompresses on the first call
    return model


def assert_same_weights(ours, theirs):
    """They round fp32 scales to bf16 before multiplying, so both may be off by a rounding."""
    assert len(quantized(ours)) >= 6
    for name, weight in ours.state_dict().items():
        exact = name not in quantized(ours) or str(weight.scheme) == "mxfp4"
        expected = theirs.state_dict()[name]
        torch.testing.assert_close(weight + 0, expected, atol=0, rtol=0 if exact else 2**-7)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_library_loads_what_we_write(scheme, tmp_path):
    folder = export(tmp_path, "--scheme", scheme, "--skip", "o_proj", **WIDE)
    ours = load_pretrained(folder)
    assert {str(weight.scheme) for weight in quantized(ours).values()} == {scheme}
    assert_same_weights(ours, loaded_by_the_library(folder))
    if scheme != "nvfp4":  # whose global scales are shared
        expected = load_pretrained(tmp_path / "plain")
        quantize_model(expected, scheme, skip="o_proj", progress=False)
        assert_same_bits(ours, expected)


def test_the_library_loads_several_schemes_and_a_quantized_head(tmp_path):
    schemes = "--scheme=mxfp4", "--scheme=lm_head=fp8", "--scheme=mlp=nvfp4"
    folder = export(tmp_path, *schemes, kind="untied")
    ours = load_pretrained(folder)
    assert {str(weight.scheme) for weight in quantized(ours).values()} == {"mxfp4", "fp8", "nvfp4"}
    assert_same_weights(ours, loaded_by_the_library(folder))


@pytest.mark.parametrize("calibrate", [False, True])
def test_weights_that_vllm_joins_share_their_global_scale(calibrate, tmp_path):
    (tmp_path / "text").write_text("Pack my box with five dozen liquor jugs. " * 5)
    options = ["--calibrate", str(tmp_path / "text"), "--windows=4"] if calibrate else []
    entries, plain = entries_of(export(tmp_path, *options)), entries_of(tmp_path / "plain")
    for group in ["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]:
        names = [f"{LAYER}{layer}_proj.weight" for layer in group]
        amax = torch.stack([plain[name].float().abs().max() for name in names]).max()
        for name in names:
            torch.testing.assert_close(entries[f"{name}_global_scale"][0], 2688 / amax)


def test_unshared_global_scales_draw_a_warning(tmp_path):
    model = build("llama").bfloat16()
    quantize_model(model, "nvfp4", progress=False)
    with pytest.warns(UserWarning, match="vLLM keeps one scale"):
        save_pretrained(model, tmp_path / "out", format="compressed-tensors")
    assert_same_weights(model, loaded_by_the_library(tmp_path / "out"))


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8"])
def test_experts_are_written_one_by_one_and_read_back_stacked(scheme, tmp_path, capsys):
    folder = export(tmp_path, "--scheme", scheme, kind="mixtral")
    if scheme == "nvfp4":
        assert "warning: transformers 5.27 ignores" in capsys.readouterr().err
    else:
        assert_same_weights(load_pretrained(folder), loaded_by_the_library(folder))
    expected = load_pretrained(tmp_path / "plain")
    quantize_model(expected, scheme, progress=False)
    stacked, entries = expected.model.layers[0].mlp.experts.gate_up_proj, entries_of(folder)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    (group,) = QuantizationConfig.model_validate(config).config_groups.values()
    prefix = f"{LAYER}block_sparse_moe.experts.2.w3."
    own = {name.removeprefix(prefix): t for name, t in entries.items() if name.startswith(prefix)}
    weight = BaseCompressor.get_value_from_registry(config["format"]).decompress(own, group)[
        "weight"
    ]
    torch.testing.assert_close(weight.bfloat16(), stacked[2][96:].dequantize(), atol=0, rtol=2**-7)
    assert f"{LAYER}block_sparse_moe.gate" in config["ignore"]
    again = load_pretrained(folder).model.layers[0].mlp.experts.gate_up_proj
    assert again.scheme == stacked.scheme
    pairs = zip(again._parts(), stacked._parts(), strict=True)
    assert all((mine == theirs).all() for mine, theirs in pairs)  # equal global scales become one


def written_like_deepseek(folder, block):
    config = hf.DeepseekV3Config(
        **dict.fromkeys(["hidden_size", "q_lora_rank", "kv_lora_rank", "v_head_dim"], 32),
        **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "moe_intermediate_size"], 16),
        **dict.fromkeys(["n_group", "topk_group", "num_hidden_layers"], 1),
        **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_experts_per_tok"], 2),
        vocab_size=99,
        n_routed_experts=3,
        first_k_dense_replace=0,
    )
    torch.manual_seed(0)
    hf.DeepseekV3ForCausalLM(config).save_pretrained(folder)
    entries, values = entries_of(folder), {}
    for name in [name for name in entries if "_proj" in name and entries[name].ndim == 2]:
        rows, cols = entries[name].shape
        scales = torch.rand(-(-rows // block), -(-cols // block)) / 100
        entries[name] = (entries[name] * 500).to(torch.float8_e4m3fn)
        entries[f"{name}_scale_inv"] = scales
        values[name] = entries[name].float() * scales.kron(torch.ones(block, block))[:rows, :cols]
    safetensors.torch.save_file(entries, folder / "model.safetensors")
    edit_config(folder, quant_method="fp8", fmt="e4m3", weight_block_size=[block, block])
    return values


def test_deepseeks_fp8_has_the_values_that_transformers_gives_it(tmp_path):
    written_like_deepseek(tmp_path, 16)
    ours = load_pretrained(tmp_path, dtype=torch.float32)
    assert str(ours.model.layers[0].mlp.experts.gate_up_proj.scheme) == "e4m3-nan:16x16:fp32"
    config = hf.FineGrainedFP8Config(dequantize=True)
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    torch.testing.assert_close(logits(ours), logits(theirs))
    assert_same_bits(dequantize_model(ours), theirs)


def test_experts_that_end_inside_a_block_keep_their_values(tmp_path):
    values = written_like_deepseek(tmp_path, 128)
    experts = load_pretrained(tmp_path).model.layers[0].mlp.experts
    for index in range(3):
        halves = [
            values[f"{LAYER}mlp.experts.{index}.{half}_proj.weight"] for half in ("gate", "up")
        ]
        assert torch.equal(experts.gate_up_proj[index].dequantize(), torch.cat(halves))


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("gpt2", [], "in a Conv1D"),
        ("gpt-oss", [], "not stored as a linear layer's matrix"),
        ("llama", ["--scheme=mxfp6-e3m2"], "written only for nvfp4"),
        ("llama", ["--scheme=lm_head=fp8"], "is tied"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(kind, options, cause, tmp_path, capsys):
    saved(kind, tmp_path / "in")
    assert convert(tmp_path / "in", tmp_path / "out", "--format=compressed-tensors", *options) == 1
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_conversion_that_moves_the_columns_of_packed_weights_is_refused():
    tensors = {"w": quantize(torch.randn(32, 32), "mxfp4")}
    with pytest.raises(ValueError, match="quantized again: its columns move"):
        on_packed_rows(lambda given: {"w": given["w"].T}, tensors)
