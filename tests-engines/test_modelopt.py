"""Folders that NVIDIA's Model Optimizer exports here, against its own arithmetic."""

import copy
import json

import modelopt.torch.quantization as mtq
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers as hf
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.model_calib import apply_pre_quant_scale_and_smooth
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from tiny_models import TOKENS, assert_same_bits, build, logits, quantized, tokenizer

from fewbits.fp_quant import set_activations
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant.hf import FewbitsConfig, load_pretrained

WIDE = {"hidden_size": 128, "intermediate_size": 256}
# Their global scale multiplies and ours divides, which rounds twice more in fp32.
CLOSE = {"atol": 0, "rtol": 2**-22}


def calibrated(kind, recipe, **changes):
    model = build(kind, **changes)
    model.config.architectures = [type(model).__name__]
    recipe = getattr(mtq, recipe) if isinstance(recipe, str) else recipe
    return mtq.quantize(model, copy.deepcopy(recipe), lambda model: model(TOKENS))


def export(model, folder):
    export_hf_checkpoint(model, export_dir=folder)
    tokenizer().save_pretrained(folder)
    return safetensors.torch.load_file(folder / "model.safetensors")


def their_values(codes, scales, global_scale=None):
    is_fp4 = codes.dtype == torch.uint8
    shape = torch.Size([*codes.shape[:-1], codes.shape[-1] * (1 + is_fp4)])
    options = {"scale": scales}
    if global_scale is not None:
        kind, options["double_scale"] = NVFP4QTensor, global_scale
    elif scales.dtype == torch.uint8:
        kind = MXFP4QTensor if is_fp4 else MXFP8QTensor
        options["scale"] = scales.reshape(-1, 1) if is_fp4 else scales
    elif scales.ndim == 4:
        kind, options = FP8QTensor, {"scale": scales[:, 0, :, 0], "block_sizes": {-1: 128, -2: 128}}
    else:
        kind, options["scale"] = FP8QTensor, scales.reshape(-1, 1)
    if kind in (NVFP4QTensor, MXFP4QTensor):
        options["block_sizes"] = {-1: shape[-1] // scales.shape[-1]}
    return kind(shape, torch.float32, codes).dequantize(torch.float32, **options)


def their_weight(entries, layer):
    parts = (entries.get(f"{layer}.weight{end}") for end in ("", "_scale", "_scale_2"))
    return their_values(*parts)


def their_nvfp4_linear(entries, layer, x):
    """Their simulation of NVFP4 needs a GPU, so the input goes through their real quantizer."""
    x, global_scale = (
        x * entries.get(f"{layer}.pre_quant_scale", 1),
        entries[f"{layer}.input_scale"],
    )
    codes, scales, _ = NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=global_scale)
    return F.linear(
        their_values(codes._quantized_data, scales, global_scale), their_weight(entries, layer)
    )


def inputs_for(layer):
    return torch.randn(1, 5, layer.in_features, generator=torch.Generator().manual_seed(0)) / 50


def convert(source, out, *options):
    return main(["convert", str(source), str(out), "--quiet", *options])


@pytest.mark.parametrize(
    ("recipe", "scheme", "activations"),
    [
        ("NVFP4_DEFAULT_CFG", "nvfp4", "nvfp4"),
        ("W4A16_NVFP4_CFG", "nvfp4", None),
        ("W4A8_NVFP4_FP8_CFG", "e2m1:1x32:e4m3-nan", "fp8"),
        ("FP8_DEFAULT_CFG", "fp8-tensor", "fp8"),
        ("FP8_PER_CHANNEL_PER_TOKEN_CFG", "fp8", "fp8"),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "fp8-block", None),
        ("MXFP8_DEFAULT_CFG", "mxfp8", "mxfp8"),
        ("MXFP4_DEFAULT_CFG", "mxfp4", "mxfp4"),
    ],
)
def test_every_entry_point_keeps_their_weights(recipe, scheme, activations, tmp_path):
    entries = export(calibrated("untied", recipe, **WIDE), folder := tmp_path / "in")
    ours = load_pretrained(folder)
    assert len(quantized(ours)) == 7
    for name, weight in quantized(ours).items():
        assert (str(weight.scheme), weight.activations) == (scheme, activations)
        assert torch.equal(weight.packed.codes, entries[name].view(torch.uint8))
        expected = their_weight(entries, name.removesuffix(".weight"))
        torch.testing.assert_close(weight.dequantize(), expected, **CLOSE)
    assert main(["inspect", str(folder)]) == 0
    assert main(["generate", str(folder), "Hi", "--max-tokens=2"]) == 0
    assert convert(folder, tmp_path / "ours") == 0
    assert_same_bits(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "ours"), ours)
    if ":" not in scheme:
        assert convert(folder, tmp_path / "ct", "--format=compressed-tensors") == 0
        assert not (tmp_path / "ct" / "hf_quant_config.json").exists()
        assert_same_bits(load_pretrained(tmp_path / "ct"), ours)


@pytest.mark.parametrize("recipe", ["FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG"])
@torch.no_grad()
def test_fp8_layers_give_the_results_of_their_simulation(recipe, tmp_path):
    theirs = calibrated("untied", recipe)
    layers = {n: m for n, m in theirs.named_modules() if n.endswith("_proj")}
    expected = {name: layer(inputs_for(layer)) for name, layer in layers.items()}
    export(theirs, tmp_path)
    ours = load_pretrained(tmp_path)
    # Exporting gives the fused projections common scales, so only the others stay as simulated.
    for name in (name for name in layers if name.endswith(("o_proj", "down_proj"))):
        layer = ours.get_submodule(name)
        torch.testing.assert_close(layer(inputs_for(layer)), expected[name], atol=1e-7, rtol=1e-5)


@torch.no_grad()
def assert_their_nvfp4_results(ours, entries):
    for name in (name.removesuffix(".weight") for name in quantized(ours)):
        layer = ours.get_submodule(name)
        expected = their_nvfp4_linear(entries, name, inputs_for(layer))
        torch.testing.assert_close(layer(inputs_for(layer)), expected, atol=1e-7, rtol=1e-5)


def test_nvfp4_layers_give_their_results(tmp_path):
    entries = export(calibrated("untied", "NVFP4_DEFAULT_CFG"), tmp_path)
    assert_their_nvfp4_results(load_pretrained(tmp_path), entries)


def test_awqs_scales_are_applied(tmp_path):
    theirs = calibrated("mixtral", "NVFP4_DEFAULT_CFG")
    for name, layer in theirs.named_modules():
        if name.endswith(("q_proj", "k_proj", "v_proj", "o_proj")):  # their search needs a GPU
            layer.input_quantizer._amax_for_smoothing = layer.input_quantizer.amax
            apply_pre_quant_scale_and_smooth(layer, torch.linspace(0.25, 4, layer.in_features))
    entries = export(theirs, tmp_path)
    assert "NVFP4_AWQ" in (tmp_path / "hf_quant_config.json").read_text()
    name = "model.layers.0.self_attn.o_proj"
    assert entries[f"{name}.pre_quant_scale"].max() > 2
    ours = load_pretrained(tmp_path)
    layer = ours.get_submodule(name)
    expected = their_nvfp4_linear(entries, name, inputs_for(layer))
    torch.testing.assert_close(layer(inputs_for(layer)), expected, atol=1e-7, rtol=1e-5)
    original = logits(build("mixtral"))
    assert (logits(set_activations(ours, None)) - original).norm() < 0.2 * original.norm()


def test_a_mixture_with_a_quantized_cache(tmp_path):
    recipe = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    fp8 = {"cfg": {"num_bits": (4, 3), "axis": None}, "enable": True}
    names = "*self_attn*weight_quantizer", "*self_attn*input_quantizer", "*[kv]_bmm_quantizer"
    recipe["quant_cfg"] += [{"quantizer_name": name, **fp8} for name in names]
    recipe["quant_cfg"] += [{"quantizer_name": "*down_proj.input_quantizer", "enable": False}]
    entries = export(calibrated("untied", recipe), tmp_path)
    assert "MIXED_PRECISION" in (tmp_path / "hf_quant_config.json").read_text()
    with pytest.warns(UserWarning, match="quantizes the KV cache"):
        ours = quantized(load_pretrained(tmp_path))
    kinds = {name.split(".")[-2]: (str(w.scheme), w.activations) for name, w in ours.items()}
    assert kinds["q_proj"] == ("fp8-tensor", "fp8")
    assert (kinds["up_proj"], kinds["down_proj"]) == (("nvfp4", "nvfp4"), ("nvfp4", None))
    for name, weight in ours.items():
        expected = their_weight(entries, name.removesuffix(".weight"))
        torch.testing.assert_close(weight.dequantize(), expected, **CLOSE)


@pytest.mark.parametrize("recipe", ["NVFP4_DEFAULT_CFG", "FP8_DEFAULT_CFG"])
def test_experts_keep_their_own_scales(recipe, tmp_path):
    entries = export(calibrated("mixtral", recipe), folder := tmp_path / "in")
    ours = load_pretrained(folder)
    experts = ours.model.layers[0].mlp.experts
    for index in range(3):
        prefix = f"model.layers.0.block_sparse_moe.experts.{index}."
        gate, down, up = (their_weight(entries, f"{prefix}w{n}") for n in (1, 2, 3))
        torch.testing.assert_close(experts.gate_up_proj[index] + 0, torch.cat([gate, up]), **CLOSE)
        torch.testing.assert_close(experts.down_proj[index] + 0, down, **CLOSE)
        scale = entries[f"{prefix}w2.input_scale"]
        assert experts.down_proj.input_scale.expand(3)[index] == (
            1 / scale if "NV" in recipe else scale
        )
    for format in "fewbits", "compressed-tensors":
        assert convert(folder, tmp_path / format, "--format", format) == 0
        assert torch.equal(logits(load_pretrained(tmp_path / format)), logits(ours))


@pytest.mark.parametrize("recipe", ["NVFP4_DEFAULT_CFG", "FP8_DEFAULT_CFG"])
def test_experts_that_are_stored_as_one_stack(recipe, tmp_path):
    entries = export(calibrated("gpt-oss", recipe), tmp_path)
    ours = load_pretrained(tmp_path)
    for name in (f"model.layers.0.mlp.experts.{part}_proj" for part in ("gate_up", "down")):
        scales, stack = entries[f"{name}_weight_scale"], ours.get_parameter(name)
        parts = (
            scales.mT.contiguous() if scales.ndim else scales,
            entries.get(f"{name}_weight_scale_2"),
        )
        expected = their_values(entries[name].mT.contiguous(), *parts).mT
        torch.testing.assert_close(stack.dequantize(), expected, **CLOSE)
    original = logits(build("gpt-oss"))
    assert (logits(ours) - original).norm() < 0.3 * original.norm()


def test_a_folder_with_only_their_own_file_is_read_and_never_quantized_again(tmp_path):
    export(calibrated("untied", "FP8_DEFAULT_CFG"), tmp_path)
    expected = load_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_bits(load_pretrained(tmp_path), expected)
    with pytest.raises(ValueError, match="quantized already"):
        hf.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=FewbitsConfig("nvfp4")
        )


def test_their_integer_format_is_refused_by_name(tmp_path):
    export(calibrated("untied", "INT8_WEIGHT_ONLY_CFG"), tmp_path)
    with pytest.raises(ValueError, match="stores int8 weights"):
        load_pretrained(tmp_path)
