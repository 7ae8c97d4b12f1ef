"""Writes a folder shard by shard, and puts it in place only when it is complete."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..paths import adding_files, contents, exists, is_file, real, replacing_folder
from . import files
from .manifest import Manifest

SHARD_BYTES = 500_000_000


def check_destination(folder: Path, overwrite: bool, source: Path | None = None) -> None:
    shown, place = repr(str(folder)), real(folder)
    if exists(place) and not place.is_dir():
        raise FileExistsError(f"{shown} is a file. Give the name of a folder.")
    if not exists(place.parent):
        raise FileNotFoundError(f"The folder {str(folder.parent)!r} does not exist.")
    for kept, role in (source, "source model"), (Path.cwd(), "current folder"):
        if kept is not None and real(kept).is_relative_to(place):
            raise FileExistsError(f"{shown} is or holds the {role}. Write somewhere else.")
    if contents(place):
        if not overwrite:
            raise FileExistsError(f"{shown} exists. Replace it with --force or overwrite=True.")
        if not (is_file(place / files.CONFIG) and any(place.glob("model*.safetensors"))):
            raise FileExistsError(f"{shown} holds files but no model, so it is never replaced.")


@contextlib.contextmanager
def staging(folder: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder that takes the place of ``folder`` if the block succeeds."""
    check_destination(folder, overwrite)
    with replacing_folder(folder, last=files.CONFIG) as draft:
        yield draft
        check_destination(folder, overwrite)  # it may have appeared meanwhile


def _variant_of(path: Path) -> frozenset[str]:
    """Equal for a file of weights, its shards and their index, but not for model.fp16.*."""
    return frozenset(re.sub(r"-\d{5}-of-\d{5}|\.index|\.json$", "", path.name).split("."))


@contextlib.contextmanager
def updating(folder: Path) -> Iterator[Path]:
    """An empty folder whose files are added to ``folder``, in place of any old weights."""
    if folder.is_file():
        raise FileExistsError(f"save_pretrained: {str(folder)!r} is a file. Give a folder.")
    with adding_files(folder) as draft:
        yield draft
        names = {path.name for path in draft.iterdir()}
        variants = {_variant_of(path) for path in draft.glob("*.safetensors")}
    for path in contents(folder):  # an old model.safetensors would be loaded in place of new shards
        if path.name not in names and _variant_of(path) in variants:
            path.unlink(missing_ok=True)


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n", "utf-8")


def copy_companions(source: Path, folder: Path) -> None:
    for name in files.companions(source):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)


def _sort_metadata(path: Path) -> None:
    """safetensors writes the keys in a random order, so equal shards would differ in bytes."""
    with path.open("rb+") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(8)
        file.write(
            json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode().ljust(length)
        )


class ShardWriter:
    """Holds at most one shard. A tensor larger than that gets a shard of its own."""

    def __init__(self, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
        self._folder, self._shard_bytes = folder, shard_bytes
        self._manifest = Manifest()
        self._pending: dict[str, Tensor] = {}
        self._shards: list[list[str]] = []
        self._pending_bytes = self.nbytes = 0

    def add(self, tensors: dict[str, Tensor]) -> None:
        if twice := tensors.keys() & self._manifest.sha256.keys():
            raise ValueError(f"The checkpoint has two tensors that both become {min(twice)!r}.")
        entries = self._manifest.add(tensors)
        nbytes = sum(entry.nbytes for entry in entries.values())
        if self._pending and self._pending_bytes + nbytes > self._shard_bytes:
            self._flush({"format": "pt"})
        # A view would keep its whole base alive, and safetensors refuses shared memory.
        self._pending |= {
            name: entry.clone() if entry.untyped_storage().nbytes() > entry.nbytes else entry
            for name, entry in entries.items()
        }
        self._pending_bytes += nbytes
        self.nbytes += nbytes

    def _flush(self, metadata: dict[str, str]) -> None:
        path = self._folder / f"{len(self._shards)}.part"
        try:
            save_file(self._pending, path, metadata)
        except SafetensorError as error:
            raise OSError(f"Could not write a shard: {error}") from error
        _sort_metadata(path)
        self._shards.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0

    def finish(self) -> None:
        self._flush({"format": "pt"} | self._manifest.metadata())
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for index, entries in enumerate(self._shards):
            name = f"model-{index + 1:05}-of-{count:05}.safetensors" if count > 1 else files.WEIGHTS
            (self._folder / f"{index}.part").rename(self._folder / name)
            weight_map |= dict.fromkeys(entries, name)
        if count > 1:
            listing = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
            write_json(self._folder / (files.WEIGHTS + files.INDEX_SUFFIX), listing)
