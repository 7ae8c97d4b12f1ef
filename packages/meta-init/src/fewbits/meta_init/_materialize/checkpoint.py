"""Opens a safetensors file, or a folder of shards, and checks it before any tensor is read."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._internals import BareKernels

WHOLE, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
_INDEX_SUFFIX = ".safetensors.index.json"
_MAX_INDEX_BYTES = 100 << 20
_MAX_NAME_BYTES = 255

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OTHERS = {
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
DTYPES = FLOATS | _OTHERS


class Entry(NamedTuple):
    """One stored tensor, or one that is made from several."""

    name: str
    path: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    read: Callable[[], Tensor]


class Checkpoint(NamedTuple):
    entries: dict[str, Entry]
    has_config: bool  # as the output of ``save_pretrained`` has
    optional: Collection[str] = ()  # the module's names that it is expected to lack
    notes: Mapping[str, list[str]] = {}  # for the warning


def have_same_bits(first: Entry, second: Entry) -> bool:
    with BareKernels():
        return first.dtype == second.dtype and torch.equal(
            *(entry.read().reshape(-1).view(torch.uint8) for entry in (first, second))
        )


def _damaged(path: Path, problem: str) -> ValueError:
    return ValueError(f"materialize_module: cannot use '{path}': {problem}.")


def open_checkpoint(
    path: Path, extra_files: Sequence[str], files: contextlib.ExitStack
) -> Checkpoint:
    """The files stay open, until ``files`` closes, so that what was checked is what is read."""
    if path.is_dir():
        path = _only_candidate(path)
    entries = (_open_shards if path.suffix.lower() == ".json" else _open_file)(path, files)
    for extra in filter(Path.is_file, map(path.with_name, extra_files)):
        entries |= _open_file(extra, files)
    return Checkpoint(entries, path.with_name(CONFIG).is_file())


def shards_of(index: Path) -> dict[str, Path]:
    return _shard_paths(index, _read_index(index))


def _shard_paths(index: Path, weight_map: dict[str, str]) -> dict[str, Path]:
    return {shard: _shard_path(index, shard) for shard in dict.fromkeys(weight_map.values())}


def _open_shards(path: Path, files: contextlib.ExitStack) -> dict[str, Entry]:
    weight_map = _read_index(path)
    shards = {name: _open_file(at, files) for name, at in _shard_paths(path, weight_map).items()}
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
    if CONFIG in names:  # from_pretrained reads these two, and passes over any variants
        names = [name for name in names if name in (WHOLE, INDEX)] or names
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

    def read(name: str) -> Tensor:
        try:
            tensor: Tensor = file.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise _damaged(path, f"{name!r} cannot be read ({error})") from error
        return tensor

    return {
        name: Entry(
            name, path, tuple(it.get_shape()), it.get_dtype(), functools.partial(read, name)
        )
        for name, it in headers.items()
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
