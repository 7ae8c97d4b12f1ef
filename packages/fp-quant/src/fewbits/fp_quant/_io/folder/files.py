"""Finds a model's files, on the disk or on the hub."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..._validation import parse_object
from ..paths import exists, is_file

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_SETTING = "transformers_weights"
INDEX_SUFFIX = ".index.json"
MAX_JSON_BYTES = 100 << 20
_MAX_NAME_BYTES = 255
_HUB_NAME = r"\w[\w.-]*/\w[\w.-]{0,95}|\w[\w.-]{0,95}"
_PICKLED_WEIGHTS = "pytorch_model.bin"
_COMPANIONS = ["*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.codes", "*.jinja", "*.py"]
_COMPANIONS += ["*.md", "LICENSE*", "NOTICE*", "tokenizer.model.v*"]
# sentence-transformers keeps its pooling and projection in folders such as 1_Pooling.
_NESTED_WEIGHTS = f"[0-9]_*/{WEIGHTS}"
_NESTED = ["additional_chat_templates/*.jinja", "[0-9]_*/*.json", _NESTED_WEIGHTS]
# A processor with several tokenizers keeps the others in folders such as qformer_tokenizer.
_NESTED += [f"*_tokenizer/{pattern}" for pattern in ("*.json", "*.txt", "*.model")]


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{str(path)!r} is over the limit of {MAX_JSON_BYTES >> 20} MiB.")
    return parse_object(path.read_bytes(), repr(str(path)))


def check_loadable_json(path: Path) -> None:
    """For a file that transformers will read, which takes fewer encodings than ``read_json``."""
    try:
        json.loads(path.read_text("utf-8"))
    except (ValueError, RecursionError) as error:
        rule = "transformers reads only JSON in UTF-8 without a byte order mark"
        raise ValueError(f"{error}. {rule}.") from None


def _is_file_name(name: object) -> bool:
    is_short = isinstance(name, str) and len(name.encode(errors="replace")) <= _MAX_NAME_BYTES
    return is_short and Path(str(name)).name == name


def _weight_map(index: Path) -> dict[str, str]:
    shards = read_json(index).get("weight_map")
    if not (isinstance(shards, dict) and shards) or not all(map(_is_file_name, shards.values())):
        raise ValueError(f"The weight_map of {str(index)!r} must name files in its own folder.")
    return shards


def indexed_entries(folder: Path) -> dict[str, str]:
    """Each entry's shard according to the index, if the folder is read through one."""
    index = folder / (WEIGHTS + INDEX_SUFFIX)
    return _weight_map(index) if is_file(index) and not is_file(folder / WEIGHTS) else {}


def _listed_files(folder: Path, allow_pickle: bool) -> list[str]:
    for weights in (WEIGHTS, _PICKLED_WEIGHTS) if allow_pickle else (WEIGHTS,):
        if is_file(folder / weights):
            return [weights]
        if is_file(index := folder / (weights + INDEX_SUFFIX)):
            return sorted(set(_weight_map(index).values()))
    return []


def weight_files(folder: Path, allow_pickle: bool = False) -> list[Path]:
    names = _listed_files(folder, allow_pickle)
    if not names:
        problem = f"{str(folder)!r} has no {WEIGHTS} and no index of shards."
        advice = f" Pickled weights ({_PICKLED_WEIGHTS}) are read only with --allow-pickle."
        raise FileNotFoundError(problem if allow_pickle else problem + advice)
    for name in names:
        if not is_file(folder / name):
            raise FileNotFoundError(f"The shard {str(folder / name)!r} is missing.")
    return [folder / name for name in names]


def _is_copied(path: Path) -> bool:
    try:
        return is_file(path)
    except OSError as error:  # such as a broken link
        warnings.warn(f"{path.name} is not copied: {error}.", stacklevel=1)
        return False


def companions(folder: Path) -> list[Path]:
    """The tokenizer, the other configs, the code and the licence, relative to the folder."""
    paths = [
        path
        for path in folder.iterdir()
        if any(fnmatchcase(path.name, pattern) for pattern in _COMPANIONS)
        and not (path.name in (CONFIG, MODELOPT_CONFIG) or path.name.endswith(INDEX_SUFFIX))
    ]
    paths += [path for pattern in _NESTED for path in folder.glob(pattern)]
    return sorted(p.relative_to(folder) for p in paths if p.name[0] != "." and _is_copied(p))


def _download(name: str, allow_pickle: bool, check: Callable[[Path], object]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=_COMPANIONS))
        if is_file(folder / CONFIG):
            check(folder)
        # The same commit for every file, and only the shards that the index names.
        snapshot_download(name, revision=folder.name, allow_patterns=[WEIGHTS, _NESTED_WEIGHTS])
        shards = _listed_files(folder, allow_pickle)
        if not shards and allow_pickle:
            shards = [_PICKLED_WEIGHTS]
        if missing := [shard for shard in shards if not (folder / shard).is_file()]:
            snapshot_download(name, revision=folder.name, allow_patterns=missing)
    except OSError as error:
        raise OSError(f"{name!r} is not a folder, and the hub did not serve it: {error}") from error
    return folder


def locate(
    model: str | os.PathLike[str],
    allow_pickle: bool = False,
    check: Callable[[Path], object] = lambda _: None,
) -> Path:
    """The folder itself, or the downloaded copy of the hub's model of that name.

    ``check`` sees the downloaded settings first, and may raise to spare the user the weights.
    """
    name, folder = os.fspath(model), Path(model)
    if not exists(folder):
        if not (isinstance(model, str) and re.fullmatch(_HUB_NAME, name)):
            raise FileNotFoundError(f"There is no folder {name!r}.")
        folder = _download(name, allow_pickle, check)
    if not folder.is_dir():
        raise NotADirectoryError(f"{name!r} is a file. Give the folder that holds {CONFIG}.")
    if not is_file(folder / CONFIG):
        raise FileNotFoundError(f"{name!r} has no {CONFIG}, so it is not a transformers model.")
    return folder
