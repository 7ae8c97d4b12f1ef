"""Damaged input is refused quickly and changes nothing, or it loads and works."""

import argparse
import contextlib
import hashlib
import io
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from damage import (
    damaged_bytes,
    damaged_json,
    damaged_objects,
    damaged_safetensors,
    damaged_tensors,
    join_safetensors,
    split_safetensors,
)
from foreign import FOLDERS
from fuzzing import fuzz, refused
from models import SCHEMES, TinyLM, assert_usable
from torch import nn

from fewbits.fp_quant import QuantizedTensor, Scheme, load, quantize, quantize_model, save
from fewbits.fp_quant._cli.data.files import read_text
from fewbits.fp_quant._io import tensor_file
from fewbits.fp_quant._io.folder.manifest import Manifest
from fewbits.fp_quant._io.folder.reader import Checkpoint

FOLDER = Path(__file__).parents[1] / "fixtures" / "folder-v1"
INDEX = "model.safetensors.index.json"
FILE_KEY, FOLDER_KEY = "fewbits.fp_quant", "fewbits.fp_quant.folder"


def contents(tensor):
    """Equal for tensors of the same kind with the same bits."""
    if isinstance(tensor, QuantizedTensor):
        return tensor.scheme, contents(tensor.dequantize())
    digest = hashlib.sha256(tensor.detach().reshape(-1).view(torch.uint8).numpy()).digest()
    return tensor.dtype, tensor.shape, digest


def state_of(tensors):
    return {name: contents(tensor) for name, tensor in tensors.items()}


def with_metadata(data, key, text):
    header, body = split_safetensors(data)
    return join_safetensors(header | {"__metadata__": {key: text}}, body)


def manifest_of(data, key):
    return json.loads(split_safetensors(data)[0]["__metadata__"][key])


@pytest.fixture
def path(tmp_path):
    model = TinyLM(8)
    quantize_model(model, {"out": "fp8", "*": "nvfp4"}, progress=False)
    save(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def loaded_or_refused(path):
    model = TinyLM(8)
    before = state_of(model.state_dict())
    if not refused(lambda: load(model, path), "^load: "):
        return model
    assert state_of(model.state_dict()) == before
    return None


def test_a_damaged_file_is_refused_or_has_the_same_values(path):
    valid, expected = path.read_bytes(), state_of(load(TinyLM(8), path).state_dict())

    def check(case):
        if case.random.random() < 0.5:
            path.write_bytes(damaged_safetensors(case, valid))
        else:
            text = damaged_json(case, manifest_of(valid, FILE_KEY))
            path.write_bytes(with_metadata(valid, FILE_KEY, text))
        if model := loaded_or_refused(path):
            assert state_of(model.state_dict()) == expected

    fuzz(check, 150)


def test_a_damaged_file_with_a_right_checksum(path):
    manifest, entries = manifest_of(path.read_bytes(), FILE_KEY), safetensors.torch.load_file(path)
    entries = {name: entry.clone() for name, entry in entries.items()}
    del manifest["sha256"]

    def check(case):
        text, tensors = json.dumps(manifest), entries
        if case.random.random() < 0.7:
            text = damaged_json(case, manifest)
        else:
            tensors = damaged_tensors(case, entries)
        with contextlib.suppress(ValueError, RecursionError):
            text = f'{text[:-1]}, "sha256": "{tensor_file.checksum(json.loads(text), tensors)}"}}'
        path.write_bytes(safetensors.torch.save(tensors, {FILE_KEY: text}))
        if model := loaded_or_refused(path):
            for tensor in model.state_dict().values():
                assert_usable(tensor)

    fuzz(check, 150)


def read_or_refused(folder, files, allow_pickle=False):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    tensors = {}

    def read():
        checkpoint = Checkpoint.of_folder(folder, allow_pickle)
        tensors.update({name: checkpoint.read(name) for name in checkpoint.parts})

    if not refused(read, folder.name, (ValueError, FileNotFoundError)):
        for tensor in tensors.values():
            assert_usable(tensor)
    return tensors


def test_a_damaged_folder_is_refused_or_has_the_same_values(tmp_path):
    valid = {path.name: path.read_bytes() for path in sorted(FOLDER.iterdir())}
    shards = [name for name in valid if name.endswith(".safetensors")]
    expected = state_of(read_or_refused(tmp_path, valid))
    assert len(expected) == 11

    def check(case):
        name = case.random.choice([*shards, INDEX, "config.json", "manifest"])
        if name == "manifest":
            text = damaged_json(case, manifest_of(valid[shards[0]], FOLDER_KEY))
            changes = {shard: with_metadata(valid[shard], FOLDER_KEY, text) for shard in shards}
        elif name in shards:
            changes = {name: damaged_safetensors(case, valid[name])}
        elif case.random.random() < 0.2:
            changes = {name: damaged_bytes(case, valid[name])}
        else:
            changes = {name: damaged_json(case, json.loads(valid[name])).encode()}
        assert state_of(read_or_refused(tmp_path, valid | changes)) in ({}, expected)

    fuzz(check, 150)


def folder_of(config, weights):
    config = config if isinstance(config, str) else json.dumps(config)
    return {"config.json": f'{{"quantization_config": {config}}}'.encode(), **weights}


def test_a_damaged_folder_with_right_checksums(tmp_path):
    valid = Manifest()
    entries = valid.add({"a": quantize(torch.ones(2, 3, 20), "nvfp4"), "b": torch.ones(3)})

    def check(case):
        layouts, tensors = valid.quantized, entries
        if case.random.random() < 0.7:
            with contextlib.suppress(ValueError, RecursionError):
                layouts = {"a": json.loads(damaged_json(case, layouts["a"]))}
        else:
            tensors = damaged_tensors(case, entries)
        sums = {n: tensor_file.checksum(layouts.get(n, {}), {n: t}) for n, t in tensors.items()}
        data = safetensors.torch.save(tensors, Manifest(layouts, sums).metadata())
        config = {"quant_method": "fewbits", "version": 1}
        read_or_refused(tmp_path, folder_of(config, {"model.safetensors": data}))

    fuzz(check, 100)


def compressed(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", **weights}}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "sparsity_config": {}}


def foreign_folders():
    fp8, fp4 = torch.ones(4, 32).to(torch.float8_e4m3fn), torch.ones(4, 16, dtype=torch.uint8)
    blocks = {"quant_method": "fp8", "weight_block_size": [2, 16]}
    nvfp4 = {"w_packed": fp4, "w_scale": fp8[:, :2].clone(), "w_global_scale": torch.ones(1)}
    return [
        (blocks, {"w": fp8, "w_scale_inv": torch.ones(2, 2)}),
        (blocks, {"w": fp8.view(2, 2, 32), "w_scale_inv": torch.ones(2, 1, 2)}),
        (compressed(num_bits=4, group_size=16), nvfp4),
        (compressed(num_bits=4, group_size=32), {"w_packed": fp4, "w_scale": fp4[:, :1].clone()}),
        (
            compressed(num_bits=8, strategy="channel"),
            {"w": fp8, "w_scale": torch.ones(4, 1), "w_zero_point": torch.zeros(4, 1)},
        ),
    ]


def test_a_damaged_folder_of_another_tool(tmp_path):
    def files(config, data):
        return folder_of(config, {"model.safetensors": data})

    folders = [(*each, safetensors.torch.save(each[1])) for each in foreign_folders()]
    for config, _, data in folders:
        assert isinstance(read_or_refused(tmp_path, files(config, data))["w"], QuantizedTensor)

    def check(case):
        config, entries, data = case.random.choice(folders)
        part = case.random.choice(["config", "tensors", "file"])
        if part == "config":
            config = damaged_json(case, config)
        elif part == "tensors":
            data = safetensors.torch.save(damaged_tensors(case, entries))
        else:
            data = damaged_safetensors(case, data)
        read_or_refused(tmp_path, files(config, data))

    fuzz(check, 250)


@pytest.mark.filterwarnings("ignore:The checkpoint")
def test_a_damaged_folder_in_any_layout(tmp_path):
    def check(case):
        settings, entries, *_ = case.random.choice(list(FOLDERS.values()))
        entries = {name: entry.contiguous().clone() for name, entry in entries.items()}
        data, own_file = safetensors.torch.save(entries), "{}"
        match case.random.choice(["config", "own file", "tensors", "tensors", "file"]):
            case "config":
                settings = damaged_json(case, settings)
            case "own file":
                settings, own_file = "null", damaged_json(case, {"quantization": settings})
            case "tensors":
                data = safetensors.torch.save(damaged_tensors(case, entries))
            case "file":
                data = damaged_safetensors(case, data)
        others = {"model.safetensors": data, "hf_quant_config.json": own_file.encode()}
        read_or_refused(tmp_path, folder_of(settings, others))

    fuzz(check, 300)


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def test_damaged_pickled_weights(tmp_path):
    state = dict(nn.Linear(2, 2).state_dict())

    def check(case):
        if case.random.random() < 0.5:
            data = pickled(damaged_objects(case, state))
        else:
            data = damaged_bytes(case, pickled(state))
        files = {"config.json": b"{}", "pytorch_model.bin": data}
        for name, tensor in read_or_refused(tmp_path, files, allow_pickle=True).items():
            assert isinstance(name, str)
            assert (tensor.device.type, tensor.layout) == ("cpu", torch.strided)

    fuzz(check, 100)


def test_a_damaged_scheme_is_refused_or_works():
    specs = [*SCHEMES, *(Scheme.parse(name)._spec for name in SCHEMES), "e4m7:2x7:e5m2-ieee"]

    def check(case):
        spec = case.random.choice(specs)
        at, digits = case.random.randrange(len(spec)), case.random.choice([1, 1, 1, 18, 19, 5000])
        new = case.random.choice([*"0123456789:x-\n٣", "all", "e8m0-nan"]) * digits
        spec = spec[:at] + new + spec[at + case.random.randrange(2) :]
        case.note(spec)
        if not refused(lambda: Scheme.parse(spec), "(?i)scheme|format"):
            assert Scheme.parse(str(Scheme.parse(spec))) == Scheme.parse(spec)
            assert quantize(torch.ones(3, 5), spec).dequantize().isfinite().all()

    fuzz(check, 150)


def test_damaged_text(tmp_path):
    record = {"text": "Größe\r\nzwei", "meta": {"id": 1}}

    def check(case):
        path = tmp_path / case.random.choice(["text.txt", "text.jsonl"])
        lines = [json.dumps(record), damaged_json(case, record)]
        encoding = case.random.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
        data = "\n".join(case.random.sample(lines, 2)).encode(encoding)
        path.write_bytes(damaged_bytes(case, data) if case.random.random() < 0.5 else data)
        if not refused(lambda: read_text(path), path.name, argparse.ArgumentTypeError):
            assert read_text(path).strip().encode()

    fuzz(check, 100)
