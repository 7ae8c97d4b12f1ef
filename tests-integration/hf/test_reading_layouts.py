"""Whole models in other tools' layouts, against compressed-tensors and transformers' loaders."""

import copy
import json
import pickle
from fnmatch import fnmatch
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers as hf
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from tiny_models import TOKENS, assert_same_bits, build, logits, quantized, saved, tokenizer

from fewbits.fp_quant import dequantize_model, quantize, set_activations
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant._io.folder.reader import Checkpoint
from fewbits.fp_quant.hf import FewbitsConfig, fast_decoding, load_pretrained

E4M3 = torch.float8_e4m3fn
WIDE = {"hidden_size": 128, "intermediate_size": 256}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def convert(source, out, *options):
    return main(["convert", str(source), str(out), "--quiet", *options])


def entries_of(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def rewrite(folder, entries, settings):
    entries = {name: entry.contiguous().clone() for name, entry in entries.items()}
    safetensors.torch.save_file(entries, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    tokenizer().save_pretrained(folder)


def assert_the_commands_agree(folder, model):
    assert main(["inspect", str(folder), "--quiet"]) == 0
    assert main(["generate", str(folder), "Hi", "--max-tokens=2", "--quiet"]) == 0
    out = folder.with_name("out")
    assert convert(folder, out) == 0
    assert_same_bits(type(model).from_pretrained(out), model)


def written_by_compressed_tensors(preset, folder):
    model = build("untied", **WIDE)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"g": scheme}, ignore=["lm_head"])
    )
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        rows, cols = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        blocks = layer.weight.data.view(rows, layer.out_features // rows, cols, -1)
        low, high, divisor = blocks.amin((1, 3)), blocks.amax((1, 3)), None
        if hasattr(layer, "weight_global_scale"):
            divisor = layer.weight_global_scale.data = generate_gparam(low.min(), high.max())
        scales = calculate_qparams(low, high, scheme.weights, global_scale=divisor)[0]
        layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
        for name, value in {"input_global_scale": 900, "input_scale": 0.005}.items():
            if hasattr(layer, name):
                getattr(layer, name).data.fill_(value * (1 + torch.rand(()).item()))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    tokenizer().save_pretrained(folder)


@pytest.mark.parametrize(
    ("preset", "scheme", "activations"),
    [
        ("NVFP4", "nvfp4", "nvfp4"),
        ("NVFP4A16", "nvfp4", None),
        ("MXFP4", "mxfp4", "mxfp4"),
        ("MXFP4xFP8", "mxfp4", "fp8-block"),
        ("MXFP6A8", "mxfp6", "mxfp8"),
        ("MXFP8", "mxfp8", "mxfp8"),
        ("FP8", "fp8-tensor", "fp8"),
        ("FP8_DYNAMIC", "fp8", "fp8"),
        ("FP8_BLOCK", "fp8-block", "fp8-block"),
    ],
)
@torch.no_grad()
def test_compressed_tensors_layers_give_that_librarys_results(
    preset, scheme, activations, tmp_path
):
    written_by_compressed_tensors(preset, folder := tmp_path / "in")
    ours, entries = load_pretrained(folder), entries_of(folder)
    theirs = hf.AutoModelForCausalLM.from_pretrained(folder)
    theirs.hf_quantizer.compressor.decompress_model(theirs)
    assert len(quantized(ours)) == 7
    for name, weight in quantized(ours).items():
        assert (str(weight.scheme), weight.activations) == (scheme, activations)
        codes = entries.get(name, entries.get(f"{name}_packed"))
        assert torch.equal(weight.packed.codes, codes.view(torch.uint8))
        layer = theirs.get_submodule(name.removesuffix(".weight")).float()
        torch.testing.assert_close(weight + 0, layer.weight, atol=0, rtol=2**-7)
        # It holds the weights in bf16. Our values leave only the rounding of inputs to compare.
        layer.weight.copy_(weight)
        x = torch.randn(1, 5, weight.shape[1])
        mine = ours.get_submodule(name.removesuffix(".weight"))(x)
        torch.testing.assert_close(mine, layer(x), atol=2e-6, rtol=1e-5)
    assert_the_commands_agree(folder, ours)


def test_gpt_oss_has_the_values_that_transformers_gives_it(tmp_path):
    saved("gpt-oss", folder := tmp_path / "in", torch.bfloat16)
    entries = entries_of(folder)
    for name in [name for name in entries if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = entries.pop(name).shape
        shape = experts, outputs, inputs // 32
        entries[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        entries[f"{name}_scales"] = torch.randint(118, 124, shape, dtype=torch.uint8)
    rewrite(folder, entries, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    ours, config = load_pretrained(folder), hf.Mxfp4Config(dequantize=True)
    assert [str(weight.scheme) for weight in quantized(ours).values()] == ["mxfp4"] * 2
    assert_the_commands_agree(folder, ours)
    theirs = hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    assert_same_bits(dequantize_model(ours), theirs)
    wide = load_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(logits(wide), logits(theirs.float()))


def powers_of_two(*shape):
    return torch.randint(116, 121, shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)


@pytest.mark.filterwarnings("ignore:The checkpoint rounds the inputs")
def test_deepseek_v4_has_the_values_that_transformers_gives_it(tmp_path):
    sizes = ["hidden_size", "moe_intermediate_size", "q_lora_rank", "o_lora_rank", "head_dim"]
    config = hf.DeepseekV4Config(
        **dict.fromkeys(sizes, 128),
        **dict.fromkeys(["num_attention_heads", "o_groups", "num_experts_per_tok"], 2),
        **{"vocab_size": 99, "num_hidden_layers": 1, "n_routed_experts": 3, "index_n_heads": 2},
    )
    torch.manual_seed(0)
    hf.DeepseekV4ForCausalLM(config).save_pretrained(folder := tmp_path / "in")
    entries = {name.removeprefix("model."): entry for name, entry in entries_of(folder).items()}
    for name, entry in list(entries.items()):
        scale = name.removesuffix("weight") + "scale"
        if ".ffn.experts." in name:
            entries[name] = torch.randint(-128, 128, (128, 64), dtype=torch.int8)
            entries[scale] = powers_of_two(128, 4)
        elif any(part in name for part in (".attn.w", ".shared_experts.")):
            entries[name] = (entry * 500).to(E4M3)
            entries[scale] = powers_of_two(*(side // 128 for side in entry.shape))
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    rewrite(folder, entries, settings)
    ours, config = load_pretrained(folder), hf.FineGrainedFP8Config(dequantize=True)
    schemes = [str(weight.scheme) for weight in quantized(ours).values()]
    assert sorted(schemes) == ["fp8-block"] * 8 + ["mxfp4"] * 2
    assert_the_commands_agree(folder, ours)
    theirs = hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    torch.testing.assert_close(logits(set_activations(ours, None)), logits(theirs))
    assert_same_bits(dequantize_model(ours), theirs)


def like_modelopt(layer, weight, input_scale=2**-10):
    """The entries, and the values that they stand for."""
    packed = quantize(weight, "nvfp4")
    return {
        f"{layer}.weight": packed.packed.codes,
        f"{layer}.weight_scale": packed.packed.scales.view(E4M3),
        f"{layer}.weight_scale_2": 1 / packed.packed.global_scale,
        f"{layer}.input_scale": torch.tensor(input_scale),
    }, packed.dequantize()


_EXPERTS = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 1, "head_dim": 32}
_EXPERTS |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}


def llama4(folder):
    sizes = {"intermediate_size": 32, "intermediate_size_mlp": 32, "num_local_experts": 3}
    hf.Llama4ForCausalLM(hf.Llama4TextConfig(**_EXPERTS, **sizes)).save_pretrained(folder)
    return "model.layers.0.feed_forward.experts"


def qwen3_vl(folder):
    text = _EXPERTS | {"moe_intermediate_size": 48, "num_experts": 3}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    vision |= {"out_hidden_size": 64, "deepstack_visual_indexes": []}
    config = hf.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    hf.Qwen3VLMoeForConditionalGeneration(config).save_pretrained(folder)
    return "model.language_model.layers.0.mlp.experts"


@pytest.mark.parametrize("write", [llama4, qwen3_vl])
def test_experts_stored_one_by_one_fill_a_model_that_expects_stacks(write, tmp_path):
    experts = write(folder := tmp_path / "in")
    entries = {name: entry for name, entry in entries_of(folder).items() if experts not in name}
    values, width = {}, 32 if write is llama4 else 48
    for index in range(3):
        for part, shape in {"gate": (width, 64), "up": (width, 64), "down": (64, width)}.items():
            layer = f"{experts}.{index}.{part}_proj"
            stored, values[index, part] = like_modelopt(layer, torch.randn(shape), 2.0**-index)
            entries |= stored
    rewrite(folder, entries, NVFP4)
    model = load_pretrained(folder)
    for name, parts in {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}.items():
        stack = model.get_parameter(f"{experts}.{name}")
        expected = torch.stack([torch.cat([values[i, part] for part in parts]) for i in range(3)])
        torch.testing.assert_close(stack + 0, expected.mT if write is llama4 else expected)
        assert (str(stack.scheme), stack.activations) == ("nvfp4", "nvfp4")
        assert stack.packed.global_scale.unique().numel() == 3 * len(parts)
        assert stack.input_scale.tolist() == [1, 2, 4]
    assert_the_commands_agree(folder, model)


@pytest.mark.filterwarnings("ignore:The checkpoint rounds the inputs")
def test_fp8_experts_that_transformers_transposes_stay_packed(tmp_path):
    experts = qwen3_vl(tmp_path)
    entries, values = entries_of(tmp_path), {}
    for name, shape in {
        f"{experts}.gate_up_proj": (3, 64, 96),
        f"{experts}.down_proj": (3, 48, 64),
    }.items():
        scales = torch.rand(3, shape[1] // 16, shape[2] // 16)
        entries |= {name: torch.randn(shape).to(E4M3), f"{name}_scale_inv": scales}
        values[name] = entries[name].float() * scales.kron(torch.ones(1, 16, 16))
    rewrite(tmp_path, entries, {"quant_method": "fp8", "weight_block_size": [16, 16]})
    stacks = quantized(load_pretrained(tmp_path))
    assert stacks.keys() == values.keys()
    for name, stack in stacks.items():
        assert stack.is_contiguous()
        assert torch.equal(stack, values[name].mT)


def mixtral_like_modelopt(folder, input_scales):
    saved("mixtral", folder)
    entries = entries_of(folder)
    for name in [name for name in entries if ".experts." in name]:
        if (scale := input_scales[name.split(".")[-2]]) is not None:
            entries |= like_modelopt(name.removesuffix(".weight"), entries[name], scale)[0]
    rewrite(folder, entries, NVFP4)


@pytest.mark.parametrize("format", ["fewbits", "compressed-tensors"])
@torch.no_grad()
def test_stacked_experts_give_the_results_of_their_separate_layers(format, tmp_path):
    mixtral_like_modelopt(folder := tmp_path / "in", dict.fromkeys(["w1", "w2", "w3"], 1.0))
    entries, prefix = entries_of(folder), "model.layers.0.block_sparse_moe.experts."
    for name in (name for name in list(entries) if name.endswith("input_scale")):
        entries[name] = torch.tensor(
            (1e-4 if "w2" in name else 1e-3) * (1 + int(name.split(".")[5]))
        )
    rewrite(folder, entries, NVFP4)
    assert convert(folder, tmp_path / "out", "--format", format) == 0
    experts = load_pretrained(tmp_path / "out").model.layers[0].mlp.experts
    assert experts.gate_up_proj.packed.global_scale.unique().numel() == 6
    x, checkpoint = torch.randn(3, 64), Checkpoint.of_folder(folder)
    results = experts(x, torch.arange(3)[:, None], torch.ones(3, 1))
    for index in range(3):
        gate, down, up = (checkpoint.read(f"{prefix}{index}.w{n}.weight") for n in (1, 2, 3))
        expected = F.linear(F.silu(F.linear(x[index], gate)) * F.linear(x[index], up), down)
        torch.testing.assert_close(results[index], expected, atol=1e-7, rtol=1e-4)


def test_gate_and_up_with_other_input_scales_take_the_wider_range(tmp_path):
    mixtral_like_modelopt(tmp_path, {"w1": 0.25, "w2": 1.0, "w3": 0.5})
    with pytest.warns(UserWarning, match="the widest range"):
        assert load_pretrained(tmp_path).model.layers[0].mlp.experts.gate_up_proj.input_scale == 2


def test_a_stack_that_is_only_partly_quantized_draws_a_warning(tmp_path):
    mixtral_like_modelopt(tmp_path, {"w1": None, "w2": 1.0, "w3": 1.0})
    with pytest.warns(UserWarning, match="only some are quantized"):
        assert len(quantized(load_pretrained(tmp_path))) == 1


def test_a_missing_expert_is_named_and_leaves_no_output(tmp_path, capsys):
    mixtral_like_modelopt(folder := tmp_path / "in", dict.fromkeys(["w1", "w2", "w3"], 1.0))
    rewrite(folder, {n: e for n, e in entries_of(folder).items() if ".1.w3." not in n}, NVFP4)
    assert convert(folder, tmp_path / "out") == 1
    message = capsys.readouterr().err
    assert "model.safetensors" in message
    assert "experts.1.w3.weight" in message
    assert list(tmp_path.iterdir()) == [folder]


@pytest.fixture
def awq(tmp_path):
    """A folder, and the unquantized model with the same function if inputs are not rounded."""
    saved("untied", folder := tmp_path / "in")
    entries, plain = entries_of(folder), build("untied")
    for name, layer in plain.named_modules():
        if name.endswith("_proj"):
            scale = torch.linspace(0.25, 4, layer.in_features)
            stored, values = like_modelopt(name, layer.weight.data / scale)
            entries |= stored | ({f"{name}.pre_quant_scale": scale})
            layer.weight.data = values * scale
    rewrite(folder, entries, NVFP4 | {"quant_algo": "NVFP4_AWQ"})
    return folder, plain


def test_awqs_scales_apply_on_every_route(awq, tmp_path):
    folder, plain = awq
    model = load_pretrained(folder)
    assert len(quantized(model)) == 7
    assert_the_commands_agree(folder, model)
    set_activations(model, None).save_pretrained(tmp_path / "again")
    again = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    for each in model, again, pickle.loads(pickle.dumps(model)):
        torch.testing.assert_close(logits(each), logits(plain))
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    for exact in True, False:
        with fast_decoding(model, exact=exact):
            fast = model.generate(TOKENS[:1], **options).logits
        torch.testing.assert_close(fast, plain.generate(TOKENS[:1], **options).logits)
    torch.testing.assert_close(dequantize_model(model).state_dict(), plain.state_dict())
    torch.testing.assert_close(logits(model), logits(plain))


def test_awqs_scales_are_never_lost(awq, tmp_path, capsys):
    folder, _ = awq
    assert convert(folder, tmp_path / "out", "--format=compressed-tensors") == 1
    assert "pre_quant_scale" in capsys.readouterr().err
    model = set_activations(load_pretrained(folder), None)
    model.save_pretrained(tmp_path / "again")  # a reader of version 1 would ignore the scales
    with safetensors.safe_open(tmp_path / "again" / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["fewbits.fp_quant.folder"])["version"] == 2
    with pytest.raises(ValueError, match="Call dequantize_model first"):
        peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(init_lora_weights="pissa"))
    adapted = peft.get_peft_model(model, peft.LoraConfig())
    with pytest.raises(ValueError, match="Call dequantize_model first"):
        adapted.merge_and_unload()
    adapted.save_pretrained(tmp_path / "adapter")
    assert convert(folder, tmp_path / "out", "--adapter", str(tmp_path / "adapter")) == 1
    assert "scales its input for AWQ" in capsys.readouterr().err


def test_from_pretrained_never_quantizes_anothers_codes(tmp_path):
    saved("untied", tmp_path)
    entries, name = entries_of(tmp_path), "model.layers.0.mlp.up_proj.weight"
    entries |= {name: entries[name].to(E4M3), f"{name}_scale": torch.tensor(2.0)}
    safetensors.torch.save_file(entries, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"quantized already.*load_pretrained"):
        hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=FewbitsConfig("fp8"))


def test_a_stored_folder_with_awqs_scales_opens():
    folder = Path(__file__).parents[1] / "fixtures" / "folder-v2-awq"
    expected = torch.tensor(json.loads((folder / "logits.json").read_text()))
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(model(torch.tensor([[1, 2, 3]])).logits[0, -1], expected)


def test_an_integer_model_on_the_hub_is_refused_before_its_weights_come(tmp_path, monkeypatch):
    def download(name, allow_patterns, revision=None):
        assert not any(fnmatch("model.safetensors", pattern) for pattern in allow_patterns)
        settings = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(ValueError, match="GPTQ's int4"):
        load_pretrained("someone/model-gptq")
