"""Files from released versions must keep opening. The fixtures are never rewritten."""

import hashlib
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from fewbits.fp_quant import QuantizationConfig, QuantizedLinear, load, quantize_model, save
from fewbits.fp_quant._cli.fitting.journal import Journal

FIXTURES = Path(__file__).parent / "fixtures"
SCHEMES = ["nvfp4", "mxfp6", "fp8-block", "e4m7:2x7:e5m2-ieee", "mxfp4"]


def build():
    model = nn.ModuleDict({name: nn.Linear(48, 3) for name in [*"abcde", "tied"]})
    model.register_buffer("ramp", torch.arange(3), persistent=False)
    return model


@pytest.fixture
def values():
    return safetensors.torch.load_file(FIXTURES / "values.safetensors")


def assert_holds_the_models_values(state, values):
    assert [str(state[f"{name}.weight"].scheme) for name in "abcde"] == SCHEMES
    assert state.keys() == values.keys() - {"deepspeed"}
    for name, tensor in state.items():
        assert tensor.dtype == torch.bfloat16
        assert torch.equal(tensor, values[name])


def test_a_version_1_checkpoint_opens(values):
    with torch.device("meta"):
        model = load(build(), FIXTURES / "model-v1.safetensors")
    assert_holds_the_models_values(model.state_dict(), values)
    assert model["tied"].weight is model["a"].weight
    assert model.ramp.tolist() == [0, 1, 2]


def test_the_documented_format_can_be_read_without_us(values):
    def canonical(value):
        return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()

    with safetensors.safe_open(FIXTURES / "model-v1.safetensors", "pt") as file:
        manifest = json.loads(file.metadata()["fewbits.fp_quant"])
        entries = {name: file.get_tensor(name) for name in sorted(file.keys())}
    raw = {name: tensor.view(torch.uint8).numpy() for name, tensor in entries.items()}
    checksum, digest = manifest.pop("sha256"), hashlib.sha256(canonical(manifest))
    for name, tensor in entries.items():
        digest.update(canonical([name, str(tensor.dtype), tensor.shape]) + raw[name].tobytes())
    assert digest.hexdigest() == checksum

    codes = np.stack([raw["a.weight"] & 15, raw["a.weight"] >> 4], -1).reshape(-1, 16)
    scales = raw["a.weight.scales"].view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    scales /= raw["a.weight.global_scale"].view("<f4")
    weight = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales[:, None]
    assert torch.equal(torch.from_numpy(weight).view(3, 48).bfloat16(), values["a.weight"])


def test_a_version_1_pickled_state_dict_opens(values):
    state = torch.load(FIXTURES / "state-dict-v1.pt", weights_only=True)
    assert_holds_the_models_values(state, values)


def test_version_1_deepspeed_parameters_and_state_dicts_open(values):
    stored = torch.load(FIXTURES / "deepspeed-v1.pt", weights_only=True)
    layer = QuantizedLinear(24, 3, quantization_config=QuantizationConfig(6, group_size=16))
    layer.load_state_dict(stored["state"])
    assert stored["parameter"].quantization_config == layer.quantization_config
    assert torch.equal(stored["parameter"].dequantized(), values["deepspeed"])
    assert torch.equal(layer.weight.dequantized(), values["deepspeed"])


def test_version_2_files_and_pickles_open_and_are_written_alike(tmp_path):
    values = safetensors.torch.load_file(FIXTURES / "values-v2.safetensors")
    model = nn.ParameterDict({name: torch.empty_like(value) for name, value in values.items()})
    load(model, FIXTURES / "model-v2.safetensors")
    for state in model, torch.load(FIXTURES / "state-dict-v2.pt", weights_only=True):
        assert all(torch.equal(state[name], value) for name, value in values.items())
        experts, int8, static = (state[name] for name in ("experts", "int8", "static"))
        assert (int8.activations, int8.input_scale) == ("int8", None)
        assert (static.activations, static.input_scale.tolist()) == ("fp8", 0.5)
        assert (experts.activations, experts.input_scale.tolist()) == ("nvfp4", [1, 2, 4])
        assert experts.packed.global_scale.shape == (3,)
    save(model, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (FIXTURES / "model-v2.safetensors").read_bytes()


def test_what_version_1_can_hold_is_still_written_as_it_was(tmp_path):
    with torch.device("meta"):
        model = load(build(), FIXTURES / "model-v1.safetensors")
    save(model, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (FIXTURES / "model-v1.safetensors").read_bytes()
    assert model["a"].weight.__reduce_ex__(2)[1][0] == 1


def test_experts_stored_with_one_global_scale_load_into_those_quantized_today():
    stored = torch.load(FIXTURES / "experts-v1.pt", weights_only=True)
    model, old = nn.ParameterDict({"experts": stored["original"]}), stored["state"]["experts"]
    quantize_model(model, "nvfp4", progress=False)
    # The last is a millionth of the first, which one global scale cannot cover.
    assert torch.equal(model["experts"][:2], old[:2])
    errors = [(w[2] - stored["original"][2]).norm() for w in (model["experts"], old)]
    assert errors[0] < 0.1 * stored["original"][2].norm() < errors[1] / 2
    model.load_state_dict(stored["state"])
    assert torch.equal(model["experts"], old)


def test_version_1_of_calibrations_progress_opens(values):
    journal = Journal(FIXTURES / "calibration-v1")
    assert journal.notes == {"e.weight": ("", 2.5), "a.weight": ("saw no token", 0.0)}
    assert not journal.is_chain
    for name, scheme in ("a.weight", "nvfp4"), ("e.weight", "mxfp4"):
        assert str(journal.weight(name).scheme) == scheme
        assert torch.equal(journal.weight(name), values[name])
