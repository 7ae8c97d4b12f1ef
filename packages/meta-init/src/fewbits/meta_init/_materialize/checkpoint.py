"""Opens a safetensors file, or a folder of shards, and checks it before any tensor is read."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

_INDEX_SUFFIX = ".safetensors.index.json"
_MAX_INDEX_BYTES = 100 << 20
_MAX_NAME_BYTES = 255


class Entry(NamedTuple):
    """One stored tensor."""

    name: str
    path: Path
    file: Any
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it

    def read(self) -> Tensor:
        try:
            tensor: Tensor = self.file.get_tensor(self.name)
        except (SafetensorError, OSError) as error:
            raise _damaged(self.path, f"{self.name!r} cannot be read ({error})") from error
        return tensor


def _damaged(path: Path, problem: str) -> ValueError:
    return ValueError(f"materialize_module: cannot use '{path}': {problem}.")


def open_checkpoint(
    checkpoint: str | os.PathLike[str], files: contextlib.ExitStack
) -> dict[str, Entry]:
    """The files stay open, until ``files`` closes, so that what was checked is what is read."""
    path = Path(checkpoint)
    if path.is_dir():
        path = _only_candidate(path)
    if path.suffix.lower() != ".json":
        return _open_file(path, files)
    weight_map = _read_index(path)
    shards = {
        shard: _open_file(_shard_path(path, shard), files)
        for shard in dict.fromkeys(weight_map.values())
    }
    for name, shard in weight_map.items():
        if name not in shards[shard]:
            raise _damaged(path, f"it places {name!r} in {shard!r}, which does not hold it")
    for shard, entries in shards.items():
        if unlisted := [name for name in entries if name not in weight_map]:
            raise _damaged(path, f"it does not list {unlisted[0]!r}, which {shard!r} holds")
    return {name: shards[shard][name] for name, shard in weight_map.items()}


def _only_candidate(folder: Path) -> Path:
    # macOS leaves a hidden "._" twin beside each file that it copies.
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    indexes = [name for name in names if name.lower().endswith(_INDEX_SUFFIX)]
    files = [name for name in names if name.lower().endswith(".safetensors")]
    # An index beside a whole file of the same name: either may be left from an earlier save.
    whole = [name for name in files if f"{name}.index.json" in indexes]
    if len(indexes) == 1 and whole and whole[0] in _read_index(folder / indexes[0]).values():
        whole = []
    candidates = indexes + whole or files
    if not candidates:
        raise FileNotFoundError(f"materialize_module: '{folder}' holds no .safetensors file.")
    if len(candidates) > 1:
        problem = f"it holds both {candidates[0]!r} and {candidates[1]!r}"
        raise _damaged(folder, f"{problem}. Pass the path of one file, or of one index")
    return folder / candidates[0]


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"materialize_module: the checkpoint file '{path}' is missing.")


def _open_file(path: Path, files: contextlib.ExitStack) -> dict[str, Entry]:
    _require_file(path)
    try:
        # Mapped pages would count as our memory, and change if the file did.
        file = files.enter_context(safe_open(path, "pt", backend="pread"))
        headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise _damaged(path, f"it is damaged, or not a safetensors file ({error})") from error
    return {
        name: Entry(name, path, file, tuple(header.get_shape()), header.get_dtype())
        for name, header in headers.items()
    }


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"{key!r} has two different values")
        found[key] = value
    return found


def _read_index(path: Path) -> dict[str, str]:
    _require_file(path)
    if path.stat().st_size > _MAX_INDEX_BYTES:
        raise _damaged(path, f"an index may have at most {_MAX_INDEX_BYTES >> 20} MiB")
    try:
        # Given bytes, json detects UTF-8, UTF-16 and UTF-32, with or without a byte order mark.
        index = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not valid JSON in a Unicode encoding ({error})") from error
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise _damaged(path, "an index needs a 'weight_map' from tensor names to file names")
    return weight_map


def _shard_path(index: Path, shard: str) -> Path:
    if len(shard.encode(errors="replace")) > _MAX_NAME_BYTES:
        raise _damaged(index, f"the shard {shard!r:.80} has a name over {_MAX_NAME_BYTES} bytes")
    # Judged by name: in a Hugging Face cache, every shard is a link to another folder.
    path = PureWindowsPath(shard)  # which understands both kinds of slash
    if path.anchor or ".." in path.parts or "\0" in shard:
        raise _damaged(index, f"the shard {shard!r} lies outside its folder")
    return index.parent.joinpath(*path.parts)
