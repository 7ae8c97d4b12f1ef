"""The oracle is an eager build followed by load_state_dict."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from eager_comparison import differences
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import Built, deferred, eager, elements_drawn, mlp
from torch import nn

from fewbits.meta_init import materialize_module

INDEX = "model.safetensors.index.json"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def network(self):
    self.embedding, self.norm, self.head = nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9)
    self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    self.head.weight = self.embedding.weight
    self.register_buffer("inv_freq", torch.rand(2), persistent=False)
    self.first_row = self.embedding.weight.detach()[0]
    self.größe = nn.Parameter(torch.from_numpy(np.ones(3, np.float32)))


@pytest.fixture
def state():
    state = Built(network).state_dict()
    del state["head.weight"]  # as safetensors requires of a tie
    return {name: (tensor + 1).contiguous() for name, tensor in state.items()}


@pytest.fixture
def sharded(state, tmp_path):
    weight_map = {name: f"part-{at % 2}.safetensors" for at, name in enumerate(state)}
    for shard in set(weight_map.values()):
        save_file({n: t for n, t in state.items() if weight_map[n] == shard}, tmp_path / shard)
    text = json.dumps(
        {"metadata": {"loss": float("nan")}, "weight_map": weight_map}, indent=1, ensure_ascii=False
    )
    (tmp_path / INDEX).write_text(text, "utf-8")
    return tmp_path


def saved(state, folder):
    save_file(state, folder / "model.safetensors")
    return folder / "model.safetensors"


def assert_loads(checkpoint, state):
    expected = eager(Built, network)
    expected.load_state_dict(state, strict=False)
    model = materialize_module(deferred(Built, network), checkpoint=checkpoint)
    assert differences(expected, model) == []


def assert_refused(checkpoint, message, error=ValueError):
    model = deferred(Built, network)
    with pytest.raises(error, match=message):
        materialize_module(model, checkpoint=checkpoint)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert differences(eager(Built, network), materialize_module(model)) == []


def test_a_file_or_its_folder(state, tmp_path):
    path = saved(state, tmp_path)
    (tmp_path / "._model.safetensors").write_bytes(b"macOS")
    for checkpoint in path, str(path), tmp_path:
        assert_loads(checkpoint, state)


def test_shards_by_their_folder_or_index(state, sharded):
    assert_loads(sharded, state)
    assert_loads(sharded / INDEX, state)


def test_shards_that_are_links_as_in_a_hugging_face_cache(state, sharded):
    (sharded / "snapshot").mkdir()
    for file in [path for path in sharded.iterdir() if path.is_file()]:
        (sharded / "snapshot" / file.name).symlink_to(file)
    assert_loads(sharded / "snapshot", state)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_index_reads_the_same_however_it_was_saved(state, sharded, encoding, newline):
    index = sharded / INDEX
    index.write_text(index.read_text("utf-8"), encoding, newline=newline)
    assert_loads(sharded, state)


def test_a_missing_head_is_initialised_and_reported_and_nothing_else_is_drawn(tmp_path):
    path = saved(mlp(2).state_dict(), tmp_path)
    model = deferred(mlp)
    with elements_drawn() as sizes, pytest.warns(UserWarning, match=r"sed: 2.weight, 2.bias\.$"):
        materialize_module(model, checkpoint=path)
    assert sizes == [400, 20]
    assert differences(eager(mlp)[2], model[2]) == []


def test_tensors_that_were_not_loaded_are_reported(tmp_path):
    path = saved(mlp(3).state_dict(), tmp_path)
    model = deferred(mlp, 2)
    materialize_module(model[0])
    report = "real already: 0.weight, 0.bias. .* not in the module: 2.bias, 2.weight"
    with pytest.warns(UserWarning, match=report):
        materialize_module(model, checkpoint=path)


@settings(max_examples=25)
@given(data=st.data())
def test_any_subset_of_the_tensors(state, tmp_path, data):
    names = data.draw(st.sets(st.sampled_from(sorted(state)), min_size=1))
    subset = {name: state[name] for name in names}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_loads(saved(subset, tmp_path), subset)
    report = "".join(str(warning.message) for warning in caught)
    assert {name for name in state if name in report} == state.keys() - names


def test_floats_take_the_modules_dtype_and_reach_transform_and_the_device(tmp_path, device):
    state = mlp().double().state_dict()
    model = deferred(mlp).bfloat16()
    path = saved(state, tmp_path)
    materialize_module(model, checkpoint=path, device=device, transform=lambda name, t: -t)
    assert torch.equal(model[1].weight, -state["1.weight"].bfloat16().to(device))


def test_the_model_does_not_depend_on_the_file_afterwards(tmp_path):
    state = mlp().state_dict()
    path = saved(state, tmp_path)
    model = materialize_module(deferred(mlp), checkpoint=path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(model[2].weight, state["2.weight"])


@pytest.mark.parametrize(
    ("bias", "message"),
    [
        (torch.ones(10), r"'head.bias' has shape \(10,\) .* but \(9,\)"),
        (torch.ones(1), r"has shape \(1,\)"),
        (torch.ones(9, dtype=torch.uint8), "'head.bias' is U8"),
        (torch.ones(9).to(torch.float8_e4m3fn), "'head.bias' is F8_E4M3"),
        (
            torch.full((9,), 1e300, dtype=torch.float64),
            "'head.bias' .* too large for torch.float32",
        ),
    ],
)
def test_a_tensor_that_does_not_fit(state, tmp_path, bias, message):
    assert_refused(saved({**state, "head.bias": bias}, tmp_path), message)


def test_tied_names_with_different_values(state, tmp_path):
    agreeing = {**state, "head.weight": state["embedding.weight"].clone()}
    assert_loads(saved(agreeing, tmp_path), agreeing)
    untied = {**state, "head.weight": torch.zeros(9, 4)}
    assert_refused(saved(untied, tmp_path), "'embedding.weight' and 'head.weight' are tied")


def test_a_checkpoint_of_another_model(state, tmp_path):
    prefixed = {f"model.{name}": tensor for name, tensor in state.items()}
    assert_refused(saved(prefixed, tmp_path), "none of the module's tensors. It has model.")


@pytest.mark.parametrize("width", [4, 400], ids=["by-size", "by-count"])
def test_a_checkpoint_that_mostly_does_not_fit(tmp_path, width):
    def build(name):
        layers = mlp(1, 50) if width == 4 else mlp(3, 2)
        return nn.ModuleDict({"shared": nn.Linear(width, width), name: layers})

    path, model = saved(build("old").state_dict(), tmp_path), deferred(build, "new")
    with pytest.raises(ValueError, match=r"does not fit.* 'old\.0\.bias'.* 'new\.0\.weight'"):
        materialize_module(model, checkpoint=path)
    assert differences(eager(build, "new"), materialize_module(model)) == []


@pytest.mark.parametrize(("stored", "built"), [(1, 9), (9, 1)])
def test_much_may_be_left_over_on_one_side(tmp_path, stored, built):
    def build(depth, head):
        return nn.ModuleDict({"body": mlp(depth), head: nn.Linear(20, 2)})

    trained, model = build(stored, "old"), deferred(build, built, "new")
    with pytest.warns(UserWarning, match=r"new\.weight.*old\.weight"):
        materialize_module(model, checkpoint=saved(trained.state_dict(), tmp_path))
    assert differences(trained.body[0], model.body[0]) == []


def test_a_name_that_is_a_folder_is_not_downloaded(state, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.chdir(tmp_path)
    assert_refused("our/model", "no file or folder .* install huggingface_hub", FileNotFoundError)
    for path in "our/model.safetensors", "./model", "our/own/model", Path("our/model"):
        assert_refused(path, "is missing", FileNotFoundError)
    Path("our/model").mkdir(parents=True)
    saved(state, Path("our/model"))
    assert_loads("our/model", state)


def test_beside_a_configuration_variants_are_passed_over(state, tmp_path):
    saved(state, tmp_path)
    save_file({"other": torch.ones(1)}, tmp_path / "model.fp16.safetensors")
    (tmp_path / "config.json").write_text("{}")
    assert_loads(tmp_path, state)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-1], lambda b: b + b"x", lambda b: b"", lambda b: b"\xff" * 8 + b[8:]],
    ids=["cut", "extended", "empty", "huge-header"],
)
def test_a_damaged_shard(sharded, damage):
    shard = sharded / "part-1.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    assert_refused(sharded, r"part-1\.safetensors': it is damaged")


def test_a_file_that_is_cut_while_it_is_read(tmp_path):
    path = saved(mlp().state_dict(), tmp_path)
    model = deferred(mlp)
    with pytest.raises(ValueError, match="cannot be read"):
        materialize_module(
            model, checkpoint=path, transform=lambda n, t: (path.write_text(""), t)[1]
        )
    assert differences(eager(mlp), materialize_module(model)) == []


def test_missing_files(sharded):
    assert_refused(sharded / "nothing", "nothing' is missing", FileNotFoundError)
    (sharded / "empty").mkdir()
    assert_refused(sharded / "empty", r"holds no \.safetensors file", FileNotFoundError)
    (sharded / "part-1.safetensors").unlink()
    assert_refused(sharded, r"part-1\.safetensors' is missing", FileNotFoundError)


def test_a_folder_with_two_checkpoints(state, sharded):
    saved(state, sharded)
    assert_refused(sharded, "holds both")
    (sharded / INDEX).unlink()
    assert_refused(sharded, "holds both")


@pytest.mark.parametrize("shard", ["../x.safetensors", "a/../../x", "..\\x", "/x", "C:\\x", "C:x"])
def test_an_index_that_points_outside_its_folder(tmp_path, shard):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"head.bias": shard}}))
    assert_refused(tmp_path, "lies outside its folder")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_map": {"a"', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"weight_map": {"a": "x", "a": "y"}}', "'a' has two different values"),
        ("[]", "needs a 'weight_map'"),
        ('{"weight_map": {"a": 1}}', "needs a 'weight_map'"),
        ('{"weight_map": {"a": "part-0.safetensors"}}', "which does not hold it"),
        ('{"weight_map": {"größe": "part-0.safetensors"}}', "does not list"),
    ],
    ids=lambda text: text[:30],
)
def test_a_damaged_index(sharded, text, message):
    (sharded / INDEX).write_text(text, "utf-8")
    assert_refused(sharded, message)


def test_an_index_past_the_limit(sharded):
    with (sharded / INDEX).open("wb") as file:
        file.truncate(101 << 20)
    assert_refused(sharded, "at most 100 MiB")


def test_each_name_of_a_state_dict_hook_is_loaded_or_reported(tmp_path):
    def rename(module, state, prefix, metadata):
        state["kernel"], state["bias"] = state.pop("weight"), -state["bias"]

    model = deferred(nn.Linear, 2, 2)
    model.register_state_dict_post_hook(rename)
    save_file({"kernel": torch.eye(2), "bias": torch.ones(2)}, tmp_path / "a.safetensors")
    with pytest.warns(UserWarning, match=r"initialised: bias\. .* made by a hook .*: bias"):
        materialize_module(model, checkpoint=tmp_path)
    assert torch.equal(model.weight, torch.eye(2))


def test_a_warnings_filter_makes_loading_strict(state, tmp_path):
    del state["head.bias"]
    assert_refused(saved(state, tmp_path), "initialised: head.bias", UserWarning)
