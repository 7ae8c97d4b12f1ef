"""Unusable paths, full disks and inconsistent folders are named, and nothing is left behind."""

import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from fewbits.fp_quant import save
from fewbits.fp_quant._io import tensor_file
from fewbits.fp_quant._io.folder import files, writer
from fewbits.fp_quant._io.folder.manifest import Manifest
from fewbits.fp_quant._io.folder.reader import Checkpoint

FIXTURES = Path(__file__).parents[1] / "fixtures"


def write_folder(folder, meanwhile=lambda: None):
    with writer.staging(folder, overwrite=False) as draft:
        shards = writer.ShardWriter(draft)
        shards.add({"w": torch.ones(2)})
        shards.finish()
        writer.write_json(draft / "config.json", {})
        meanwhile()


def save_file(path):
    save(nn.Linear(2, 2), path)


def test_a_destination_of_the_wrong_kind_is_refused(tmp_path):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(IsADirectoryError, match="Give the name of a file"):
        save_file(tmp_path)
    with pytest.raises(FileExistsError, match="is a file"):
        write_folder(tmp_path / "file")
    with pytest.raises(FileExistsError, match="is a file"), writer.updating(tmp_path / "file"):
        pass
    with pytest.raises(FileNotFoundError, match="missing' does not exist"):
        write_folder(tmp_path / "missing" / "out")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_a_folder_that_appears_during_the_write_is_kept(tmp_path):
    with pytest.raises(FileExistsError, match="exists"):
        write_folder(tmp_path / "out", lambda: shutil.copytree(FIXTURES, tmp_path / "out"))
    assert (tmp_path / "out" / "values.safetensors").is_file()


@pytest.mark.parametrize(("module", "write"), [(tensor_file, save_file), (writer, write_folder)])
def test_a_full_disk_is_an_os_error(module, write, tmp_path, monkeypatch):
    def full_disk(*_):
        raise SafetensorError("No space left on device")

    monkeypatch.setattr(module, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        write(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("write", "count"), [(save_file, 1), (write_folder, 2)])
def test_each_file_is_flushed_before_it_gets_its_name(write, count, tmp_path, monkeypatch):
    visible = []
    monkeypatch.setattr(os, "fsync", lambda _: visible.append((tmp_path / "out").exists()))
    write(tmp_path / "out")
    assert visible == [False] * count


def test_a_tensor_is_written_only_once(tmp_path):
    shards = writer.ShardWriter(tmp_path)
    shards.add({"w": torch.ones(2)})
    with pytest.raises(ValueError, match="two tensors that both become 'w'"):
        shards.add({"w": torch.zeros(2)})


def test_a_source_that_is_not_a_model_folder_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        files.locate(tmp_path)
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(files.MAX_JSON_BYTES + 1)
    with pytest.raises(NotADirectoryError, match="Give the folder"):
        files.locate(tmp_path / "config.json")
    with pytest.raises(ValueError, match="over the limit of 100 MiB"):
        Checkpoint.of_folder(tmp_path)


def test_shards_that_overlap_or_lack_a_manifest_are_refused(tmp_path):
    paths = [tmp_path / f"{name}.safetensors" for name in "ab"]
    for path in paths:
        safetensors.torch.save_file({"w": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="'w' is in more than one shard"):
        Checkpoint(paths, {})
    with pytest.raises(ValueError, match="no shard holds its manifest"):
        Checkpoint(paths[:1], {"quantization_config": {"quant_method": "fewbits", "version": 1}})


def test_a_shard_that_shrinks_after_it_was_opened_is_named(tmp_path):
    write_folder(tmp_path / "out")
    checkpoint = Checkpoint.of_folder(tmp_path / "out")
    (tmp_path / "out" / files.WEIGHTS).write_bytes(b"")
    with pytest.raises(ValueError, match="'w' is truncated"):
        checkpoint.read("w")


def test_a_missing_shard_and_a_manifest_without_checksums_are_named():
    last = FIXTURES / "folder-v1" / "model-00002-of-00002.safetensors"
    with pytest.raises(ValueError, match="is missing"):
        Checkpoint([last], files.read_json(last.with_name("config.json")))
    with pytest.raises(ValueError, match="its manifest is damaged"):
        Manifest.find([Manifest(quantized={"w": {}}).metadata()])
