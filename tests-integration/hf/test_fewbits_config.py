"""from_pretrained and save_pretrained, against quantize_model on the plainly loaded model."""

import copy
import json
import pickle
import shutil
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as hf
from tiny_models import KINDS, assert_same_bits, build, logits, quantized, saved
from transformers.quantizers import auto

from fewbits.fp_quant import dequantize_model, quantize_model
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant._io.folder.reader import Checkpoint
from fewbits.fp_quant._weights.choices import Choice
from fewbits.fp_quant.hf import FewbitsConfig, load_pretrained, save_pretrained

FIXTURES = Path(__file__).parents[2] / "packages" / "fp-quant" / "tests" / "fixtures"
MIXED = {"lm_head": "mxfp8", "o_proj": None, "mlp": "mxfp4", "*": "nvfp4"}


def forget_the_plug_in(monkeypatch):
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "fewbits")
    monkeypatch.delitem(auto.AUTO_QUANTIZER_MAPPING, "fewbits")


def load_quantized(folder, scheme="nvfp4", kind="llama", **options):
    architecture = saved(kind, folder)
    return architecture.from_pretrained(
        folder, quantization_config=FewbitsConfig(scheme), **options
    )


@pytest.mark.parametrize("kind", KINDS)
def test_every_route_gives_the_same_bits_and_none_loads_without_us(kind, tmp_path, monkeypatch):
    plain = tmp_path / "plain"
    model = load_quantized(plain, kind=kind)
    architecture = type(model)
    expected = architecture.from_pretrained(plain)
    assert len(quantize_model(expected, "nvfp4", progress=False).layers) >= 4
    assert_same_bits(model, expected)

    model.save_pretrained(tmp_path / "method", max_shard_size="20KB")
    save_pretrained(expected, tmp_path / "function")
    assert main(["convert", str(plain), str(tmp_path / "command"), "--quiet"]) == 0
    folders = [tmp_path / route for route in ("method", "function", "command")]
    for folder in folders:
        loaded, notes = architecture.from_pretrained(folder, output_loading_info=True)
        assert not any(notes.values())
        assert_same_bits(loaded, expected)
    assert_same_bits(load_pretrained(folders[0]), expected)

    forget_the_plug_in(monkeypatch)
    for folder in folders:
        with pytest.raises(RuntimeError, match=r"mismatched_sizes|conversion of the weights"):
            architecture.from_pretrained(folder)


@pytest.mark.parametrize("kind", ["llama", "untied"])
def test_a_scheme_for_each_weight_and_a_quantized_head_round_trip(kind, tmp_path, device):
    model = load_quantized(tmp_path / "plain", MIXED, kind, device_map={"": device})
    expected = type(model).from_pretrained(tmp_path / "plain").to(device)
    quantize_model(expected, MIXED, progress=False)
    model.save_pretrained(tmp_path / "out")
    loaded = type(model).from_pretrained(tmp_path / "out", device_map={"": device})
    loaded.save_pretrained(tmp_path / "again")
    for each in (
        model,
        loaded,
        copy.deepcopy(loaded),
        load_pretrained(tmp_path / "again").to(device),
    ):
        assert_same_bits(each, expected)
        assert str(each.lm_head.weight.scheme) == "mxfp8"
        assert (each.lm_head.weight is each.model.embed_tokens.weight) == (kind == "llama")
        assert not each.lm_head.weight.requires_grad
    assert list(loaded.config.quantization_config.scheme.items()) == list(MIXED.items())


def test_only_one_plain_weight_is_alive_at_a_time(tmp_path, monkeypatch):
    seen, alive, quantize = [], [], Choice.quantize

    def watch(choice, operation, name, weight):
        seen.append(weakref.ref(weight))
        alive.append(sum(reference() is not None for reference in seen))
        return quantize(choice, operation, name, weight)

    monkeypatch.setattr(Choice, "quantize", watch)
    load_quantized(tmp_path, dtype=torch.bfloat16)
    assert alive == [1] * 7


def test_another_dtype_keeps_the_codes_and_the_layers_that_need_fp32(tmp_path):
    model = load_quantized(tmp_path / "plain", kind="t5")
    model.save_pretrained(tmp_path / "out")
    narrow = type(model).from_pretrained(tmp_path / "out", dtype=torch.float16)
    plain = type(model).from_pretrained(tmp_path / "plain", dtype=torch.float16)
    dtypes = {name: tensor.dtype for name, tensor in narrow.state_dict().items()}
    assert dtypes == {name: tensor.dtype for name, tensor in plain.state_dict().items()}
    assert set(dtypes.values()) == {torch.float16, torch.float32}
    for name, weight in quantized(narrow).items():
        assert torch.equal(weight.packed.codes, quantized(model)[name].packed.codes)


def test_another_head_can_be_put_on_a_saved_model(tmp_path):
    model = load_quantized(tmp_path / "plain", kind="bert")
    model.save_pretrained(tmp_path / "out")
    base = hf.AutoModel.from_pretrained(tmp_path / "out", add_pooling_layer=False)
    classifier = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    for each in base, classifier.bert:
        assert quantized(each).keys() == quantized(model.bert).keys()
        assert all(map(torch.equal, quantized(each).values(), quantized(model.bert).values()))
    assert logits(classifier).shape == (2, 2)


def test_dequantizing_gives_a_model_that_anyone_can_load(tmp_path, monkeypatch):
    model = load_quantized(tmp_path / "plain", kind="mixtral")
    expected = dequantize_model(copy.deepcopy(model))
    model.dequantize().save_pretrained(tmp_path / "out")
    forget_the_plug_in(monkeypatch)
    assert_same_bits(type(model).from_pretrained(tmp_path / "out"), expected)


def test_a_version_1_folder_loads():
    model = hf.AutoModelForCausalLM.from_pretrained(FIXTURES / "folder-v1")
    values = safetensors.torch.load_file(FIXTURES / "folder-v1-values.safetensors")
    assert len(quantized(model)) == 8
    assert all(torch.equal(model.state_dict()[name], value) for name, value in values.items())


@pytest.mark.parametrize("damage", ["checksum", "newer than"])
def test_a_damaged_or_newer_folder_is_refused(damage, tmp_path):
    folder = shutil.copytree(FIXTURES / "folder-v1", tmp_path / "model")
    if damage == "checksum":
        shard = min(folder.glob("*.safetensors"))
        shard.write_bytes(shard.read_bytes()[:-1] + b"\x55")
    else:
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"]["version"] = 3
        (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=damage):
        hf.AutoModelForCausalLM.from_pretrained(folder)


def test_each_tensor_of_a_folder_is_read_once_even_if_the_model_has_no_place_for_it(monkeypatch):
    names, read = [], Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda *args: names.append(args[1]) or read(*args))
    hf.AutoModel.from_pretrained(FIXTURES / "folder-v1", num_hidden_layers=0)
    hf.AutoModelForCausalLM.from_pretrained(FIXTURES / "folder-v1")
    assert sorted(names) == sorted([*Checkpoint.of_folder(FIXTURES / "folder-v1").parts] * 2)


@pytest.mark.parametrize(("kind", "dtype"), [("llama", "bfloat16"), ("t5", "float16")])
def test_convert_rounds_from_the_configs_dtype_as_loading_does(kind, dtype, tmp_path):
    architecture, config = saved(kind, tmp_path / "plain"), tmp_path / "plain" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": dtype}))
    expected = architecture.from_pretrained(tmp_path / "plain")
    quantize_model(expected, "nvfp4", progress=False)
    assert main(["convert", str(tmp_path / "plain"), str(tmp_path / "out"), "--quiet"]) == 0
    assert_same_bits(architecture.from_pretrained(tmp_path / "out"), expected)


def test_a_config_of_another_shape_is_refused(tmp_path):
    model = load_quantized(tmp_path / "plain")
    model.save_pretrained(tmp_path / "out")
    for name, config in ("plain", FewbitsConfig("nvfp4")), ("out", None):
        with pytest.raises(RuntimeError, match="mismatched_sizes"):
            type(model).from_pretrained(
                tmp_path / name, quantization_config=config, intermediate_size=32
            )


def test_a_weight_with_nan_is_named(tmp_path):
    model = build("llama")
    model.model.layers[0].mlp.up_proj.weight.data[0, :2] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"up_proj.weight' holds 2 NaN"):
        type(model).from_pretrained(tmp_path, quantization_config=FewbitsConfig("mxfp4"))


@pytest.mark.parametrize("source", ["plain", "packed"])
def test_offloading_is_refused_and_auto_plans_with_packed_sizes(source, tmp_path):
    architecture = saved("untied", tmp_path / "plain", num_hidden_layers=8)
    options = {"quantization_config": FewbitsConfig("nvfp4")}
    model = architecture.from_pretrained(tmp_path / "plain", **options)
    model.save_pretrained(tmp_path / "packed")
    options = (options if source == "plain" else {}) | {"offload_folder": tmp_path / "offload"}
    for placement in (
        {"device_map": {"model": "cpu", "lm_head": "disk"}},
        {"device_map": "auto", "max_memory": {"cpu": 100_000}},
    ):
        with pytest.raises(ValueError, match="cannot be offloaded"):
            architecture.from_pretrained(tmp_path / source, **options, **placement)
    assert not (tmp_path / "offload").exists()
    # The model has 1 MB unquantized, and 0.2 MB packed.
    fitting = {"device_map": "auto", "max_memory": {"cpu": 400_000}}
    assert_same_bits(architecture.from_pretrained(tmp_path / source, **options, **fitting), model)


@pytest.mark.parametrize(
    ("scheme", "options", "cause"),
    [("int4", {}, "Unknown scheme"), ({}, {}, "empty"), ("fp8", {"scales": "mse"}, "absmax")],
)
def test_bad_settings_are_refused_at_once(scheme, options, cause):
    with pytest.raises(ValueError, match=cause):
        FewbitsConfig(scheme, **options)


def test_a_model_with_nothing_quantized_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="no quantized weight"):
        save_pretrained(build("llama"), tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_experts_survive_the_hubs_layout_of_one_tensor_each(tmp_path):
    model = load_quantized(tmp_path / "plain", "mxfp4", "mixtral")
    save_pretrained(model, tmp_path / "out", format="compressed-tensors")
    assert_same_bits(load_pretrained(tmp_path / "out"), model)


def test_a_model_that_is_sharded_while_it_loads_is_refused():
    model = build("llama")
    model.config.distributed_config = {"tp_size": 2}
    quantizer = auto.AutoHfQuantizer.from_config(FewbitsConfig("nvfp4"), pre_quantized=False)
    with pytest.raises(ValueError, match="Drop the distributed_config"):
        quantizer.preprocess_model(model)


def test_nothing_of_ours_stays_on_a_model_that_dequantized_itself(tmp_path):
    assert b"fewbits" not in pickle.dumps(load_quantized(tmp_path).dequantize())


@pytest.mark.parametrize("kind", ["llama", "mixtral", "t5", "whisper"])
def test_scales_are_shared_while_loading_as_they_are_afterwards(kind, tmp_path):
    architecture = saved(kind, tmp_path / "plain")
    config = FewbitsConfig("nvfp4", share_scales=True)
    model = architecture.from_pretrained(tmp_path / "plain", quantization_config=config)
    expected = architecture.from_pretrained(tmp_path / "plain")
    quantize_model(expected, "nvfp4", share_scales=True, progress=False)
    assert_same_bits(model, expected)
    scales = [float(weight.packed.global_scale.min()) for weight in quantized(model).values()]
    assert len(set(scales)) <= len(scales) - 2
    model.save_pretrained(tmp_path / "out")
    assert architecture.from_pretrained(tmp_path / "out").config.quantization_config.share_scales


def test_weights_that_share_a_scale_with_a_missing_one_are_still_quantized(tmp_path):
    architecture = saved("llama", tmp_path)
    entries = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del entries["model.layers.0.self_attn.q_proj.weight"]
    safetensors.torch.save_file(entries, tmp_path / "model.safetensors")
    config = FewbitsConfig("nvfp4", share_scales=True)
    model = architecture.from_pretrained(tmp_path, quantization_config=config)
    attention = model.model.layers[0].self_attn
    k, v = attention.k_proj.weight, attention.v_proj.weight
    assert k.packed.global_scale == v.packed.global_scale
