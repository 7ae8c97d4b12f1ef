"""Reads a folder's weights one tensor at a time, in any layout that we know."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._tensor.quantized import QuantizedTensor
from ..._validation import check_version, is_dense, prefix_errors
from .. import tensor_file
from ..paths import exists
from . import files
from .layouts.base import WEIGHT_SCALES, Layout, Settings
from .layouts.choice import layout_for, settings_of
from .manifest import METHOD, VERSION, Manifest

_FLOATS = {"float32": torch.float32, "float16": torch.float16}


def _quantization_of(folder: Path, config: dict[str, Any]) -> tuple[Settings | None, Layout | None]:
    """The settings, and their layout if they are another tool's."""
    extra = folder / files.MODELOPT_CONFIG
    with prefix_errors(f"Cannot use {str(folder)!r}"):
        settings = settings_of(config, lambda: files.read_json(extra) if exists(extra) else None)
    if settings is None or settings.get("quant_method") == METHOD:
        return settings, None
    source = folder / files.CONFIG if settings_of(config) == settings else extra
    with prefix_errors(f"Cannot use {str(source)!r}"):
        return settings, layout_for(settings)


def check_settings(folder: Path) -> None:
    """Refuses a format that we cannot run, without looking at any weight."""
    _quantization_of(folder, files.read_json(folder / files.CONFIG))


def check_unquantized(paths: Sequence[Path], own_names: Collection[str]) -> None:
    """transformers does not see settings in hf_quant_config.json, and takes codes for values."""
    for path in (path for path in paths if path.suffix == ".safetensors"):
        for entry in tensor_file.open_entries(path)[1]:
            if WEIGHT_SCALES.fullmatch(entry) and entry not in own_names:
                raise ValueError(
                    f"{str(path)!r} is quantized already, since it holds {entry!r}. Load its "
                    "folder with fewbits.fp_quant.hf.load_pretrained."
                )


def _unpickle(path: Path) -> dict[str, Callable[[], Tensor]]:
    try:
        state = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # damage makes the unpickler raise exceptions of every type
        raise ValueError(
            f"{path.name!r} is truncated, damaged or not a file of weights ({error!r:.300})"
        ) from None
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and is_dense(tensor) and tensor.is_cpu
        for name, tensor in state.items()
    ):
        raise ValueError(f"{path.name!r} is not a dict from names to dense tensors")
    for name, tensor in state.items():
        # With strides of 0, a few bytes can stand for terabytes.
        if not isinstance(tensor, QuantizedTensor) and tensor.nbytes > path.stat().st_size:
            raise ValueError(f"{name!r} is larger than {path.name!r}, which holds it")
    return {name: tensor.detach().clone for name, tensor in state.items()}


class Checkpoint:
    """``parts`` maps each tensor's name to its entries. Any fault raises ValueError."""

    def __init__(
        self, paths: Sequence[Path], config: dict[str, Any], allow_pickle: bool = False
    ) -> None:
        self.folder, self.config = paths[0].parent, config
        self.dtype_name = config.get("dtype") or config.get("torch_dtype")
        self._readers: dict[str, Callable[[], Tensor]] = {}
        # What it has and we do not use. Each is also a warning, and reading may add more.
        self.notes: list[str] = []
        self._shards: dict[str, Path] = {}
        settings, self._layout = _quantization_of(self.folder, config)
        self.method: str | None = None
        with self._naming(self.folder):
            self.manifest = Manifest.find([self._open(path, allow_pickle) for path in paths])
            self.parts = self._group(settings)
        # Our folders use the model's own names, even one that a merge left with nothing quantized.
        self.has_model_names = self.method == METHOD
        if self.has_model_names and self.manifest and not self.manifest.quantized:
            self.method = None
        self._warn()

    @classmethod
    def of_folder(cls, folder: Path, allow_pickle: bool = False) -> Checkpoint:
        config = files.read_json(folder / files.CONFIG)
        usual = files.WEIGHTS + ("" if (folder / files.WEIGHTS).is_file() else files.INDEX_SUFFIX)
        if (named := config.get(files.WEIGHTS_SETTING)) not in (None, usual):
            raise ValueError(
                f"The config.json of {str(folder)!r} names {named!r} as its weights. Give them "
                f"their usual name, such as {files.WEIGHTS}, and remove {files.WEIGHTS_SETTING}."
            )
        _quantization_of(folder, config)  # an unknown format matters more than its files' names
        return cls(files.weight_files(folder, allow_pickle), config, allow_pickle)

    @contextlib.contextmanager
    def _naming(self, path: Path) -> Iterator[None]:
        with prefix_errors(f"Cannot use {str(path)!r}"), torch.device("cpu"):
            yield

    def _warn(self) -> None:
        for note in list(self._layout.notes.values() if self._layout else ())[len(self.notes) :]:
            self.notes.append(note)
            warnings.warn(note, stacklevel=1)

    def file_of(self, name: str) -> Path:
        """The shard that holds a tensor, or its codes."""
        return next((self._shards[entry] for entry in self.parts[name]), self.folder)

    def _open(self, path: Path, allow_pickle: bool) -> dict[str, str]:
        if path.suffix != ".bin":
            metadata, readers = tensor_file.open_entries(path)
        elif allow_pickle:
            metadata, readers = {}, _unpickle(path)
        else:
            raise ValueError(f"{path.name!r} is a pickle, which is read only with --allow-pickle")
        if twice := readers.keys() & self._readers.keys():
            shards = f"{self._shards[min(twice)].name!r} and {path.name!r}"
            raise ValueError(f"{min(twice)!r} is in more than one shard: {shards}")
        self._readers |= readers
        self._shards |= dict.fromkeys(readers, path)
        return metadata

    def _group_foreign(self, layout: Layout) -> dict[str, list[str]]:
        # Some scales are optional, so only the index can tell that one was lost.
        for entry, shard in files.indexed_entries(self.folder).items():
            if entry not in self._readers and "scale" in entry:
                raise ValueError(f"its index puts {entry!r} in {shard!r}, but no shard has it")
        groups = layout.group(self._shards)
        self.method = layout.METHOD if any(map(layout.is_quantized, groups)) else None
        return groups

    def _group(self, settings: Settings | None) -> dict[str, list[str]]:
        entries, manifest = self._readers, self.manifest
        if settings is not None and self._layout is None:
            self.method = METHOD
            check_version(settings.get("version"), VERSION)
            if manifest is None:
                raise ValueError("no shard holds its manifest, so it is incomplete or rewritten")
        if manifest and (odd := manifest.sha256.keys() ^ entries.keys()):
            state = "is not in its manifest" if min(odd) in entries else "is missing"
            raise ValueError(f"{min(odd)!r} {state}")
        if self._layout and not (manifest and manifest.quantized):
            return self._group_foreign(self._layout)
        groups = {
            name: [name + suffix for suffix in tensor_file.SUFFIXES if name + suffix in entries]
            for name in (manifest.quantized if manifest else ())
        }
        if groups and self.method is None:
            raise ValueError("its weights are quantized, but config.json lost quantization_config")
        taken = {entry for group in groups.values() for entry in group}
        return groups | {entry: [entry] for entry in entries if entry not in taken}

    def read(self, name: str) -> Tensor:
        """A tensor on the CPU, quantized or not, and verified if the folder has checksums."""
        entries = {}
        for entry in self.parts[name]:
            with self._naming(self._shards[entry]):
                entries[entry] = self._readers[entry]()
                if self.manifest:
                    self.manifest.verify(entry, entries[entry])
        with self._naming(self.file_of(name)):
            if self.manifest and name in self.manifest.quantized:
                return tensor_file.take_quantized(name, self.manifest.quantized[name], entries)
            if self._layout and self._layout.is_quantized(name):
                # Only the config records the dtype that these weights stand for.
                dtype = _FLOATS.get(str(self.dtype_name), torch.bfloat16)
                weight = self._layout.assemble(name, entries, dtype)
                self._warn()
                return weight
            tensor = entries[name]
            is_codes = tensor.is_floating_point() or (self._layout and name.endswith(".weight"))
            if is_codes and tensor.element_size() == 1:
                lost = (
                    ""
                    if self._layout
                    else f", since it has no quantization_config or {files.MODELOPT_CONFIG}"
                )
                raise ValueError(
                    f"{name!r} is {tensor.dtype}, and has no scales that we know of{lost}"
                )
            return tensor
