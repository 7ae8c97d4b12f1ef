"""Other tools' layouts, on entries whose values are worked out here."""

import json
import warnings

import pytest
import safetensors.torch
import torch
from foreign import E4M3, FOLDERS, FP4, FP8, NVFP4, compressed, modelopt

from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant._io.folder import files
from fewbits.fp_quant._io.folder.reader import Checkpoint

pytestmark = pytest.mark.filterwarnings("error")
W = "up.weight"
STATIC = {W: FP8, "up.weight_scale": torch.tensor(0.5), "up.input_scale": torch.tensor(0.25)}
ROWS = {W: FP8, "up.weight_scale": torch.ones(4, 1)}
PER_TOKEN = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}


def write(folder, settings, entries, own_file=None):
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    if own_file is not None:
        (folder / "hf_quant_config.json").write_text(json.dumps(own_file))
    entries = {name: entry.clone() for name, entry in entries.items() if entry is not None}
    safetensors.torch.save_file(entries, folder / "model.safetensors")
    return folder


def read_all(folder):
    checkpoint = Checkpoint.of_folder(folder)
    return {name: checkpoint.read(name) for name in checkpoint.parts}


@pytest.mark.parametrize("case", FOLDERS.values(), ids=FOLDERS)
def test_each_layout_gives_its_values_packed(case, tmp_path):
    (weight,) = read_all(write(tmp_path, case.settings, case.entries)).values()
    assert (str(weight.scheme), weight.activations) == (case.scheme, case.activations)
    assert torch.equal(weight.dequantize().float(), case.values)
    scale = weight.input_scale
    assert (None if scale is None else scale.tolist()) == case.input_scale


@pytest.mark.parametrize(
    ("settings", "own_file"),
    [
        (None, {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}),
        (None, {"quant_algo": "nvfp4"}),
        ({"quant_algo": "NVFP4", "producer": {"name": "modelopt"}}, None),
        ({"quantization": {"quant_algo": "NVFP4", "group_size": 16}}, None),
        ({"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}, None),
        ({"quant_method": "modelopt"}, {"quantization": {"quant_algo": "NVFP4"}}),
        (
            modelopt("MIXED_PRECISION"),
            {"quantization": {"quantized_layers": {"up": {"quant_algo": "NVFP4"}}}},
        ),
    ],
)
def test_modelopts_settings_may_be_in_either_file(settings, own_file, tmp_path):
    weight = read_all(write(tmp_path, settings, NVFP4, own_file))[W]
    assert (str(weight.scheme), weight.activations) == ("nvfp4", "nvfp4")
    assert not files.companions(tmp_path)  # in a converted folder, vLLM would believe that file


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_modelopts_file_may_come_from_windows(encoding, tmp_path):
    text = json.dumps({"quantization": {"quant_algo": "NVFP4"}}, indent=1).replace("\n", "\r\n")
    (write(tmp_path, None, NVFP4) / "hf_quant_config.json").write_text(text, encoding)
    assert read_all(tmp_path)[W].activations == "nvfp4"


def test_modelopts_file_beside_unquantized_weights_or_another_format_is_ignored(tmp_path):
    stale = {"quantization": {"quant_algo": "NVFP4"}}
    assert Checkpoint.of_folder(write(tmp_path, None, {W: FP8.float()}, stale)).method is None
    assert read_all(write(tmp_path, compressed(), ROWS, stale))[W].activations is None


def renamed(entries, layer):
    return {name.replace("up", layer): entry for name, entry in entries.items()}


def test_layers_with_like_tensors_take_the_format_that_names_them(tmp_path):
    algorithms = {"a": "NVFP4", "b.experts": "W4A16_NVFP4"}
    layers = {layer: {"quant_algo": algorithm} for layer, algorithm in algorithms.items()}
    entries = renamed(NVFP4, "a") | renamed(NVFP4 | {"up.input_scale": None}, "b.experts.0.w1")
    weights = read_all(
        write(tmp_path, modelopt("MIXED_PRECISION", quantized_layers=layers), entries)
    )
    assert [weights[name].activations for name in sorted(weights)] == ["nvfp4", None]

    groups = [
        compressed(targets=["Linear"]),
        compressed(PER_TOKEN, targets=["re:.*mlp"]),
        compressed(targets=["b.mlp"]),
    ]
    settings = groups[0] | {
        "config_groups": {str(i): each["config_groups"]["g"] for i, each in enumerate(groups)}
    }
    entries = renamed(ROWS, "a.mlp") | renamed(ROWS, "b.mlp") | renamed(ROWS, "c")
    weights = read_all(write(tmp_path, settings, entries))
    assert [weights[name].activations for name in sorted(weights)] == ["fp8", None, None]


def transforms(*locations):
    uses = [{"targets": ["Linear"], "location": location} for location in locations]
    return {"transform_config": {"config_groups": {"R1": {"type": "hadamard", "apply": uses}}}}


def test_a_rotation_that_is_part_of_the_weights_needs_nothing(tmp_path):
    settings = compressed() | transforms("weight_input", "weight_output")
    assert torch.equal(read_all(write(tmp_path, settings, ROWS))[W].float(), FP8.float())


ONE = torch.ones(())
DEEPSEEK = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("settings", "entries", "told"),
    [
        (modelopt("FP8", kv_cache_quant_algo="FP8"), STATIC, "KV cache"),
        (modelopt("FP8"), STATIC | {"a.k_proj.k_scale": ONE, "a.v_proj.v_bias": ONE}, "KV cache"),
        (compressed() | {"kv_cache_scheme": {"num_bits": 8}}, ROWS, "KV cache"),
        (compressed(), ROWS | {"attn.k_scale": ONE, "attn.v_zero_point": ONE}, "KV cache"),
        (compressed(), ROWS | {"up.output_scale": ONE}, "'up.output_scale', are neither used"),
        (modelopt("W4A16_NVFP4"), NVFP4, "'up.input_scale', are neither used"),
        (modelopt("NVFP4"), NVFP4 | {"up.input_scale": None}, "no input scales"),
        (compressed() | {"sparsity_config": {"format": "dense"}}, ROWS, "sparsity_config"),
        (compressed(output_activations=PER_TOKEN), ROWS, "not the input of a quantized weight"),
        (compressed(PER_TOKEN | {"strategy": "tensor"}), ROWS, "float8 with the strategy 'tensor'"),
        (compressed(PER_TOKEN | {"type": "int"}), ROWS, "int8 with the strategy 'token'"),
        (DEEPSEEK | {"weight_block_size": [64, 64]}, {W: FP8, "up.scale": ONE}, "each 64 values"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, ROWS, "_scale_ub"),
    ],
)
def test_what_is_not_used_is_told_once(settings, entries, told, tmp_path, capsys):
    write(tmp_path, settings, entries | renamed(entries, "with"))
    with pytest.warns(UserWarning, match=told) as caught:
        assert read_all(tmp_path).keys() == {W, "with.weight"}
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert main(["inspect", str(tmp_path), "--json", "--quiet"]) == 0
    output = capsys.readouterr()
    assert told in output.err
    assert json.loads(output.out)["unused"] == [str(caught[0].message)]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "GPTQ's int4"),
        ({"quant_method": "awq", "w_bit": 4}, "AWQ's int4"),
        ({"quant_method": "auto-round", "bits": 2}, "AutoRound's int2"),
        ({"quant_method": "hqq"}, "HQQ's integer"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes.* int8"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "bitsandbytes.*nf4"),
        ({"group_size": 64, "bits": 4}, "4-bit.*MLX"),
        ({"quant_method": "quark"}, "'quark'"),
        (compressed(weights={"type": "int", "num_bits": 4, "group_size": 128}), "int4 weights"),
        (modelopt("W4A16_AWQ"), "W4A16_AWQ', which stores int4"),
        (modelopt("NVFP4_SVD"), "ModelOpt's 'NVFP4_SVD'"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "W8A16"}}), "int8"),
        (modelopt("MIXED_PRECISION"), "no quantized_layers"),
        (modelopt("NVFP4", group_size=0), "group_size is 0"),
        (compressed() | transforms("weight_input", "input"), "transform_config"),
        (DEEPSEEK | {"weight_block_size": [128]}, "weight_block_size"),
        (DEEPSEEK | {"activation_scheme": "other"}, "activation_scheme"),
    ],
)
def test_a_refusal_names_the_format_and_needs_no_weights(settings, named, tmp_path):
    (write(tmp_path, settings, {}) / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=f"config.json': .*{named}"):
        Checkpoint.of_folder(tmp_path)


NAN = torch.full((4, 2), 0x7F, dtype=torch.uint8).view(E4M3)
GPT_OSS = FOLDERS["gpt-oss"].entries


@pytest.mark.parametrize(
    ("settings", "entries", "cause"),
    [
        (modelopt("NVFP4"), NVFP4 | {"up.weight_scale_2": None}, "'up.weight' needs a global"),
        (modelopt("NVFP4"), NVFP4 | {"up.weight_scale": None}, "'up.weight_scale_2' is in"),
        (modelopt("NVFP4"), NVFP4 | {W: None}, "'up.weight_scale(_2)?' is in"),
        (modelopt("W4A16_NVFP4"), {W: FP4}, "'up.weight' is torch.uint8, and has no scales"),
        (modelopt("NVFP4"), NVFP4 | {"up.weight_scale_2": -ONE}, "'up.weight_scale_2' must be"),
        (modelopt("NVFP4"), NVFP4 | {"up.input_scale": 0 * ONE}, "'up.input_scale' must be"),
        (modelopt("NVFP4"), NVFP4 | {"up.input_scale": torch.ones(2)}, "'up.input_scale' is .*2,"),
        (modelopt("NVFP4"), NVFP4 | {"up.weight_scale": NAN}, "'up.weight' holds NaN"),
        (modelopt("NVFP4"), NVFP4 | {"up.weight_scale": NAN[:2]}, "'up.weight'.* do not fit"),
        (modelopt("FP8"), NVFP4, "'up.weight'.* do not fit"),
        (modelopt("FP8"), STATIC | {"up.scale": ONE}, "both 'up.scale' and 'up.weight_scale'"),
        (
            modelopt("FP8"),
            renamed(STATIC, "a") | STATIC | {"up.input_scale": None},
            "'up.weight' lacks the input scale",
        ),
        (None, STATIC, "'up.weight' .*hf_quant_config.json"),
        ({"quant_method": "mxfp4"}, GPT_OSS | {"up_proj_scales": None}, "'up_proj_blocks' is in"),
        (
            {"quant_method": "mxfp4"},
            GPT_OSS | {"up_proj_blocks": FP4},
            "'up_proj_blocks' has shape",
        ),
        (
            {"quant_method": "mxfp4"},
            GPT_OSS | {"up_proj_scales": GPT_OSS["up_proj_scales"] | 255},
            "'up_proj' holds NaN",
        ),
    ],
)
def test_an_inconsistent_folder_gets_an_error_with_the_file_and_the_tensor(
    settings, entries, cause, tmp_path
):
    with pytest.raises(ValueError, match=cause) as caught:
        read_all(write(tmp_path, settings, entries))
    assert "model.safetensors'" in str(caught.value)


def test_settings_that_disagree_or_are_damaged_name_their_files(tmp_path):
    write(tmp_path, modelopt("FP8"), STATIC, {"quantization": {"quant_algo": "NVFP4"}})
    with pytest.raises(ValueError, match=r"hf_quant_config.json says 'NVFP4', but its config.json"):
        read_all(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text("{")
    with pytest.raises(ValueError, match=r"hf_quant_config.json' is not valid JSON"):
        read_all(tmp_path)


def test_a_weight_may_span_shards_and_the_index_reveals_a_lost_scale(tmp_path):
    (write(tmp_path, modelopt("NVFP4"), {}) / "model.safetensors").unlink()
    shards = {name: f"{number}.safetensors" for number, name in enumerate(NVFP4)}
    for name, shard in shards.items():
        safetensors.torch.save_file({name: NVFP4[name]}, tmp_path / shard)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": shards}))
    assert torch.equal(read_all(tmp_path)[W].float(), FOLDERS["modelopt nvfp4"].values)
    index.write_text(json.dumps({"weight_map": shards | {"up.pre_quant_scale": "0.safetensors"}}))
    with pytest.raises(ValueError, match=r"'up.pre_quant_scale' in '0.safetensors', but no shard"):
        read_all(tmp_path)
