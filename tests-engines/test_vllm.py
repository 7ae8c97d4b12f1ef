"""Our compressed-tensors folders in vLLM's loader, against our own reading of them.

vLLM also loads each folder dequantized by us, which gives the expected values under its own names.
"""

import ast
import functools
import importlib.util
import json
import re
import shutil
from pathlib import Path

import pytest
import shrunk_models
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from fewbits.fp_quant import QuantizedTensor, quantize_model
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant._io.folder.reader import Checkpoint
from fewbits.fp_quant._weights.fused import fused_groups
from fewbits.fp_quant.hf import load_pretrained, save_pretrained

LLAMA, MIXTRAL, GEMMA3 = "LlamaForCausalLM", "MixtralForCausalLM", "Gemma3ForConditionalGeneration"
W4A4 = "--activations=nvfp4 --calibrate=text --windows=2"
W8A8 = "--scheme=fp8 --activations=fp8"
BLOCKS = "--scheme=fp8-block --activations=fp8-block"
MIXED = "--scheme=nvfp4 --scheme=*.1.*=mxfp4"
AMPERE = 80
DENSE = [LLAMA, "Qwen3ForCausalLM", "Gemma3ForCausalLM", "Phi3ForCausalLM", "GPTNeoXForCausalLM"]
DENSE += ["Qwen3_5ForCausalLM", "Lfm2ForCausalLM", "NemotronHForCausalLM", "Mamba2ForCausalLM"]
EXPERTS = [MIXTRAL, "Qwen2MoeForCausalLM", "Qwen3MoeForCausalLM", "DeepseekV3ForCausalLM"]
EXPERTS += ["Glm4MoeForCausalLM", "Qwen3NextForCausalLM", "Qwen3_5MoeForConditionalGeneration"]
VISION = [GEMMA3, "Qwen3_5ForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration"]
VISION += [f"{name}ForConditionalGeneration" for name in ("Llava", "Glm4v", "Blip2", "PaliGemma")]
ENCODERS = ["BertModel", "RobertaForSequenceClassification", "WhisperForConditionalGeneration"]
MODERN_BERT = "ModernBertModel"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    @functools.cache
    def folder(architecture, **changes):
        shrunk_models.saved(architecture, path := tmp_path_factory.mktemp("plain"), **changes)
        return path

    return folder


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    """Writes the folder "out", and returns what the command said about vLLM."""
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("Pack my box with five dozen liquor jugs. " * 20)

    def run(source, options=""):
        arguments = "out", "--format=compressed-tensors", "--quiet", "--force", *options.split()
        assert main(["convert", str(source), *arguments]) == 0
        return " ".join(line for line in capsys.readouterr().err.splitlines() if "vLLM" in line)

    return run


@pytest.fixture
def load(vllm, tmp_path):
    """How vLLM would run each quantized layer of "out", whose weights must be ours."""

    def run(*capability):
        folder, expected = tmp_path / "out", tmp_path / "expected"
        shutil.copytree(folder, expected, dirs_exist_ok=True)
        checkpoint = Checkpoint.of_folder(folder)
        tensors = {name: checkpoint.read(name) for name in checkpoint.parts}
        for name, tensor in tensors.items():
            tensors[name] = tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor
        save_file(tensors, expected / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        del config["quantization_config"]
        (expected / "config.json").write_text(json.dumps(config))
        differing, methods = vllm("compare", folder, expected, *capability)
        if differing:
            raise RuntimeError(f"vLLM misread {differing}")
        assert methods
        return methods

    return run


@pytest.mark.parametrize("architecture", [*DENSE, *EXPERTS, *VISION, *ENCODERS, MODERN_BERT])
def test_the_default_export_loads_with_our_weights(architecture, plain, export, load):
    assert export(plain(architecture)) == ""
    assert set(load().values()) <= {"W4A16Fp4", "W4A16Nvfp4MoE"}


@pytest.mark.parametrize("architecture", [*DENSE, *EXPERTS, *VISION, MODERN_BERT])
def test_each_layer_gets_its_own_scheme(architecture, plain, export, load):
    assert export(plain(architecture), MIXED) == ""
    assert {"Mxfp4" in method for method in load().values()} == {False, True}


@pytest.mark.parametrize("architecture", [LLAMA, GEMMA3, MODERN_BERT])
def test_skipped_layers_stay_unquantized(architecture, plain, export, load):
    assert export(plain(architecture), "--scheme=fp8 --skip=layers.1") == ""
    assert not any(".1." in name for name in load())


@pytest.mark.parametrize(
    ("options", "dense", "experts"),
    [
        (W4A4, "W4A4Fp4", "W4A4Nvfp4MoE"),
        ("--scheme=mxfp4", "W4A4Mxfp4", "W4A4Mxfp4MoE"),
        ("--scheme=mxfp4 --activations=mxfp4", "W4A4Mxfp4", "W4A4Mxfp4MoE"),
        ("--scheme=mxfp4 --activations=fp8", "W4A8Mxfp4", "W4A8Mxfp4MoE"),
        ("--scheme=mxfp4 --activations=fp8-block", "W4A8Mxfp4", "W4A8Mxfp4MoE"),
        ("--scheme=mxfp6", "W6A8Mxfp6", None),
        ("--scheme=mxfp6 --activations=mxfp8", "W6A8Mxfp6", None),
        ("--scheme=mxfp8", "W8A8Mxfp8", "W8A8Mxfp8MoE"),
        ("--scheme=mxfp8 --activations=mxfp8", "W8A8Mxfp8", "W8A8Mxfp8MoE"),
        ("--scheme=fp8", "W8A16Fp8", None),
        (W8A8, "W8A8Fp8", "W8A8Fp8MoE"),
        ("--scheme=fp8-tensor", "W8A16Fp8", None),
        ("--scheme=fp8-tensor --activations=fp8", "W8A8Fp8", None),
        ("--scheme=fp8-block", None, None),
        ("--scheme=fp8-block --activations=fp8", "W8A8Fp8", "W8A8Fp8MoE"),
        (BLOCKS, "W8A8Fp8", "W8A8Fp8MoE"),
        ("--activations=fp8", None, None),
    ],
)
def test_a_scheme_draws_a_warning_just_where_it_fails(options, dense, experts, plain, export, load):
    for architecture, methods in (LLAMA, {dense}), (MIXTRAL, {dense, experts}):
        warning = export(plain(architecture), options)
        assert bool(warning) == (None in methods)
        if warning:
            with pytest.raises(RuntimeError, match="vLLM failed"):
                load()
            cure = re.findall(r"Use (--[^.,]*)", warning)[-1].replace("FILE", "text")
            assert not export(
                plain(architecture), cure if "--scheme" in cure else f"{options} {cure}"
            )
            load()
        else:
            assert set(load().values()) == methods


@pytest.mark.parametrize("options", [W8A8, BLOCKS])
def test_a_gpu_without_fp8_still_loads_the_weights(options, plain, export, load):
    export(plain(LLAMA), options)
    assert set(load(AMPERE).values()) == {"W8A16Fp8"}


@pytest.mark.parametrize("architecture", [LLAMA, MIXTRAL])
def test_the_calibrated_input_scales_arrive(architecture, plain, export, vllm, tmp_path):
    export(plain(architecture), W4A4)
    weights = (p for p in load_pretrained("out").parameters() if isinstance(p, QuantizedTensor))
    ours = {scale for weight in weights for scale in weight.input_scale.flatten().tolist()}
    assert vllm("input_scales", tmp_path / "out") == ours
    assert len(ours) == 4 * shrunk_models.LAYERS


@pytest.mark.parametrize("architecture", [LLAMA, "Qwen3_5ForConditionalGeneration"])
@pytest.mark.parametrize("scheme", ["nvfp4", "fp8"])
def test_a_quantized_output_layer_loads(architecture, scheme, plain, export, load):
    assert export(plain(architecture), f"--scheme=nvfp4 --scheme=lm_head={scheme}") == ""
    assert any(name.endswith("lm_head") for name in load())


@pytest.mark.parametrize(
    ("architecture", "changes", "options", "cause", "cure"),
    [
        (LLAMA, {}, "--skip=q_proj", "q_proj.weight', 'model", "--skip=[qkv]_proj"),
        (LLAMA, {}, "--scheme=nvfp4 --scheme=up_proj=fp8", "gate_proj", "--scheme=mlp=fp8"),
        (MIXTRAL, {}, "--skip=down_proj", "experts.gate_up_proj", "--skip=experts"),
        ("Qwen2MoeForCausalLM", {}, "--scheme=nvfp4 --scheme=shared_expert_gate=fp8", "--skip", ""),
        ("BertForSequenceClassification", {}, "", "--skip bert.pooler.dense", "--skip=pooler"),
        ("BertForMaskedLM", {}, "", "--skip cls.predictions.transform", "--skip=transform"),
        ("BertModel", {}, MIXED, "quantized alike", ""),
        ("WhisperForConditionalGeneration", {}, "--skip=fc1", "quantized alike", ""),
        ("BloomForCausalLM", {}, "", "--scheme fp8", "--scheme=fp8"),
        ("Mamba2ForCausalLM", {}, "--scheme=lm_head=fp8", "--skip lm_head", ""),
        ("Qwen2AudioForConditionalGeneration", {}, "--scheme=audio_tower=fp8", "tower", ""),
        (LLAMA, {"num_key_value_heads": 1}, BLOCKS, "no multiple of 128", W8A8),
    ],
)
def test_what_vllm_refuses_is_said_with_its_cure(
    architecture, changes, options, cause, cure, plain, export, load
):
    assert cause in export(plain(architecture, **changes), options)
    with pytest.raises(RuntimeError, match=r"vLLM (failed|misread)"):
        load()
    assert export(plain(architecture, **changes), cure) == ""
    load()


def test_the_scales_of_fp8_training_are_left_out(plain, export, load, tmp_path):
    source = shutil.copytree(plain(LLAMA), tmp_path / "trained")
    scales = {"model.layers.0.mlp.up_proj.scaling_input_scale": torch.ones(())}
    save_file(load_file(source / "model.safetensors") | scales, source / "model.safetensors")
    export(source)
    load()


@pytest.mark.parametrize(("scheme", "activations"), [("nvfp4", None), ("fp8-tensor", "fp8")])
def test_a_model_quantized_in_python_needs_shared_scales(
    scheme, activations, plain, load, tmp_path
):
    def save(**options):
        model = load_pretrained(plain("Qwen3_5ForCausalLM"))
        quantize_model(model, scheme, activations=activations, progress=False, **options)
        save_pretrained(model, tmp_path / "out", format="compressed-tensors", overwrite=True)
        shrunk_models.tokenizer().save_pretrained(tmp_path / "out")

    with pytest.warns(UserWarning, match="share_scales=True"):
        save()
    with pytest.raises(RuntimeError, match=r"misread .*in_proj_qkvz"):
        load()
    save(share_scales=True)
    load()


def packed_modules():
    """Each list of layers that some architecture's packed_modules_mapping joins."""
    root = Path(importlib.util.find_spec("vllm").origin).parent
    for path in [*root.glob("model_executor/models/*.py"), *root.glob("models/**/*.py")]:
        text = path.read_text()
        for node in ast.walk(ast.parse(text)) if "packed_modules_mapping" in text else ():
            match node:
                case ast.Assign([ast.Name("packed_modules_mapping")], ast.Dict(_, lists)):
                    for each in lists:
                        if isinstance(each, ast.List) and len(each.elts) > 1:
                            yield tuple(name.rpartition(".")[2] for name in ast.literal_eval(each))


def test_every_group_that_vllm_lists_is_one_of_ours():
    groups = set(packed_modules())
    assert len(groups) > 20
    for names in groups:
        layers = nn.ModuleDict(
            {name: nn.Linear(16, 16) for name in (*names, "o_proj", "down_proj")}
        )
        assert fused_groups(layers) == [[f"{name}.weight" for name in names]]
