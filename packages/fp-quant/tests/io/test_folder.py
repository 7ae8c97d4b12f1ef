"""The checkpoint folder and `fewbits-quant inspect`, neither of which needs transformers."""

import hashlib
import json
import pkgutil
import re
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fewbits.fp_quant import quantize
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant._io.folder import writer
from fewbits.fp_quant._io.folder.reader import Checkpoint

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIRST, LAST = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
INDEX = "model.safetensors.index.json"
OURS = {"quant_method": "fewbits", "version": 1}
FP8 = {"quant_method": "fp8", "weight_block_size": [2, 4]}
CODES = torch.ones(4, 8).to(torch.float8_e4m3fn)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "folder-v1", tmp_path / "model")


def read_all(folder):
    checkpoint = Checkpoint.of_folder(folder)
    return {name: checkpoint.read(name) for name in checkpoint.parts}


def write(folder, tensors, config=OURS, shard_bytes=1000):
    with writer.staging(folder, overwrite=True) as draft:
        shards = writer.ShardWriter(draft, shard_bytes)
        for name, tensor in tensors.items():
            shards.add({name: tensor})
        shards.finish()
        writer.write_json(draft / "config.json", {"quantization_config": config})


def replace(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def test_a_version_1_folder_opens():
    values = safetensors.torch.load_file(FIXTURES / "folder-v1-values.safetensors")
    tensors = read_all(FIXTURES / "folder-v1")
    assert tensors.keys() == values.keys()
    assert all(torch.equal(tensors[name], values[name]) for name in values)
    schemes = {str(tensor.scheme) for tensor in tensors.values() if hasattr(tensor, "scheme")}
    assert schemes == {"nvfp4", "mxfp4", "mxfp8", "fp8-block"}


def test_the_checksums_are_as_the_manual_specifies():
    def encode(value):
        return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()

    with safetensors.safe_open(FIXTURES / "folder-v1" / LAST, "pt") as file:
        manifest = json.loads(file.metadata()["fewbits.fp_quant.folder"])
        assert manifest["quantized"].keys() & set(file.offset_keys())
        for name in file.offset_keys():
            entry = file.get_tensor(name)
            head = encode(manifest["quantized"].get(name, {}))
            head += encode([name, str(entry.dtype), list(entry.shape)])
            digest = hashlib.sha256(head + entry.view(torch.uint8).numpy().tobytes())
            assert digest.hexdigest() == manifest["sha256"][name]


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(st.sampled_from(["nvfp4", "mxfp6", "fp8", None]), st.integers(0, 9)), min_size=1
    ),
    st.integers(1, 2000),
)
def test_any_tensors_come_back_from_shards_of_any_size(tmp_path, kinds, shard_bytes):
    tensors = {}
    for index, (scheme, rows) in enumerate(kinds):
        values = torch.randn(rows, 21)
        tensors[f"layer.{index}"] = quantize(values, scheme).T if scheme else values.T
    write(tmp_path / "model", tensors, shard_bytes=shard_bytes)
    loaded = read_all(tmp_path / "model")
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert type(loaded[name]) is type(tensor)
        assert torch.equal(loaded[name], tensor)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        (INDEX, FIRST, LAST, "is missing"),
        (INDEX, FIRST, "../" + FIRST, "files in its own folder"),
        (INDEX, FIRST, "other.safetensors", "other.safetensors' is missing"),
        (INDEX, FIRST, "x" * 256, "files in its own folder"),
        ("config.json", "[]", "[" * 64 + "]" * 64, "nested more than 64 deep"),
        (FIRST, r"\"version\":1", r"\"version\":2", "different saves"),
        ("config.json", '"version": 1', '"version": 3', "newer than"),
        ("config.json", "quantization_config", "other", "lost quantization_config"),
        ("config.json", "{", "[", "not valid JSON"),
        ("config.json", '"fewbits"', '"gptq"', "quantized with 'gptq'"),
    ],
    ids=lambda text: text[:30],
)
def test_inspect_names_the_fault(folder, capsys, name, old, new, cause):
    replace(folder / name, old.encode(), new.encode())
    assert main(["inspect", str(folder)]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_inspect_lists_every_tensor(folder, capsys, encoding):
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding)
    assert main(["inspect", str(folder)]) == 0
    text = capsys.readouterr().out
    assert re.search(r"q_proj.weight +32x32 +nvfp4 +580 B +4.53\n", text)
    assert text.endswith("All checksums match.\n")
    assert main(["inspect", str(folder), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["bytes"] == json.loads((folder / INDEX).read_text())["metadata"]["total_size"]
    assert len(result["tensors"]) == 11


def test_inspect_reads_a_single_file_and_shows_names_as_text(tmp_path, capsys):
    assert main(["inspect", str(FIXTURES / "model-v1.safetensors")]) == 0
    assert "mxfp6" in capsys.readouterr().out
    write(tmp_path / "model", {"\x1b[2J\nname": torch.ones(1)})
    assert main(["inspect", str(tmp_path / "model")]) == 0
    assert r"'\x1b[2J\nname'" in capsys.readouterr().out


def compressed(**weights):
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"} | weights
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}


@pytest.mark.parametrize(
    ("config", "entries", "cause"),
    [
        (FP8, {"w_scale_inv": torch.ones(2, 3)}, "do not fit"),
        (FP8, {"w_scale_inv": torch.full((2, 2), torch.inf)}, "NaN or infinite"),
        (FP8, {"w_scale_inv": torch.ones(2, 2), "w": CODES.float()}, "not an FP4 or E4M3"),
        (FP8, {"w_multiplier": torch.ones(2, 2)}, "no scales that we know of"),
        (compressed(), {"w_scale": torch.ones(4, 1), "w_zero_point": torch.ones(4)}, "zero points"),
        (FP8, {"w_scale_inv": torch.ones(2, 2, dtype=torch.int32)}, "scale of torch.int32"),
        (FP8, {"w_scale_inv": torch.ones(0), "w": CODES.new_empty(1 << 40, 0, 0)}, "an element"),
        (FP8, {"w_scale_inv": torch.ones(4097), "w": CODES.new_zeros(4097, 1, 1)}, "4096 experts"),
        (compressed(type="int"), {}, "int8 weights"),
        (compressed(symmetric=False), {}, "only symmetric FP4, FP6 and FP8"),
        (compressed() | {"transform_config": {"config_groups": 1}}, {}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24"),
    ],
)
def test_a_foreign_layout_that_we_would_misread_is_refused(tmp_path, config, entries, cause):
    write(tmp_path / "model", {"w": CODES} | entries, config)
    with pytest.raises(ValueError, match=cause):
        read_all(tmp_path / "model")


def test_an_index_cannot_have_a_pickle_read_unasked(tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "w.bin")
    writer.write_json(tmp_path / INDEX, {"weight_map": {"w": "w.bin"}})
    writer.write_json(tmp_path / "config.json", {})
    with pytest.raises(ValueError, match="read only with --allow-pickle"):
        read_all(tmp_path)
    assert Checkpoint.of_folder(tmp_path, allow_pickle=True).read("w") == 1


def test_a_failed_swap_puts_the_old_folder_back(folder, monkeypatch):
    rename = Path.rename

    def failing(path, target):
        if (path.suffix, target) == (".tmp", folder):
            raise OSError("no space left")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(OSError, match="no space"):
        write(folder, {"w": torch.ones(1)})
    assert list(folder.parent.iterdir()) == [folder]
    assert len(read_all(folder)) == 11


def test_a_folder_of_other_files_is_never_replaced(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="never replaced"):
        write(tmp_path, {"w": torch.ones(1)})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_the_script_says_which_extra_it_lacks(monkeypatch, capsys):
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    script = pkgutil.resolve_name(re.search(r'fewbits-quant = "(.+)"', project)[1])
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert script(["generate", "model", "Hi"]) == 1
    assert "fewbits-fp-quant[hf]" in capsys.readouterr().err


@pytest.mark.parametrize(
    "option", ["--scheme=int4", "--windows=0", "--calibrate=none", "--device=x"]
)
def test_a_bad_argument_exits_with_2(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["convert", "model", "out", option])
    assert f"argument {option.partition('=')[0]}:" in capsys.readouterr().err
