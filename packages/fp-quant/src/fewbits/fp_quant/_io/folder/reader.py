"""Reads a folder's weights one tensor at a time, in any layout that we know."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._tensor.quantized import QuantizedTensor
from ..._validation import check_version, is_dense, prefix_errors
from .. import tensor_file
from . import files, foreign_reader
from .manifest import METHOD, VERSION, Manifest

_FLOATS = {"float32": torch.float32, "float16": torch.float16}


def _quantization_of(config: dict[str, Any]) -> Any:
    nested = config.get("text_config")
    inner = nested.get("quantization_config") if isinstance(nested, dict) else None
    return config.get("quantization_config") or inner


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
        self._blocks: list[foreign_reader.Block] = []
        self.method: str | None = None
        with self._naming_the_folder():
            self.manifest = Manifest.find([self._open(path, allow_pickle) for path in paths])
            self.parts = self._group(_quantization_of(config))
        # Our folders use the model's own names, even one that a merge left with nothing quantized.
        self.has_model_names = self.method == METHOD
        if self.has_model_names and self.manifest and not self.manifest.quantized:
            self.method = None

    @classmethod
    def of_folder(cls, folder: Path, allow_pickle: bool = False) -> Checkpoint:
        config = files.read_json(folder / files.CONFIG)
        usual = files.WEIGHTS + ("" if (folder / files.WEIGHTS).is_file() else files.INDEX_SUFFIX)
        if (named := config.get(files.WEIGHTS_SETTING)) not in (None, usual):
            raise ValueError(
                f"The config.json of {str(folder)!r} names {named!r} as its weights. Give them "
                f"their usual name, such as {files.WEIGHTS}, and remove {files.WEIGHTS_SETTING}."
            )
        return cls(files.weight_files(folder, allow_pickle), config, allow_pickle)

    @contextlib.contextmanager
    def _naming_the_folder(self) -> Iterator[None]:
        with prefix_errors(f"Cannot use {str(self.folder)!r}"), torch.device("cpu"):
            yield

    def _open(self, path: Path, allow_pickle: bool) -> dict[str, str]:
        if path.suffix != ".bin":
            metadata, readers = tensor_file.open_entries(path)
        elif allow_pickle:
            metadata, readers = {}, _unpickle(path)
        else:
            raise ValueError(f"{path.name!r} is a pickle, which is read only with --allow-pickle")
        if twice := readers.keys() & self._readers.keys():
            raise ValueError(f"{min(twice)!r} is in more than one shard")
        self._readers |= readers
        return metadata

    def _group(self, quantization: Any) -> dict[str, list[str]]:
        entries, manifest = self._readers, self.manifest
        if not isinstance(quantization, dict | None):
            raise ValueError("its quantization_config is not a JSON object")
        self.method = None if quantization is None else str(quantization.get("quant_method"))
        if self.method == METHOD:
            check_version((quantization or {}).get("version"), VERSION)
            if manifest is None:
                raise ValueError("no shard holds its manifest, so it is incomplete or rewritten")
        if manifest and (odd := manifest.sha256.keys() ^ entries.keys()):
            state = "is not in its manifest" if min(odd) in entries else "is missing"
            raise ValueError(f"{min(odd)!r} {state}")
        if quantization is not None and self.method != METHOD:
            self._blocks = foreign_reader.block_shapes(quantization)
            return foreign_reader.group_entries(entries)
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
        with self._naming_the_folder():
            entries = {entry: self._readers[entry]() for entry in self.parts[name]}
            if self.manifest:
                for entry, tensor in entries.items():
                    self.manifest.verify(entry, tensor)
                if name in self.manifest.quantized:
                    return tensor_file.take_quantized(name, self.manifest.quantized[name], entries)
            if len(entries) > 1:
                # Only the config records the logical dtype of foreign_reader weights.
                dtype = _FLOATS.get(str(self.dtype_name), torch.bfloat16)
                return foreign_reader.assemble(name, entries, self._blocks, dtype)
            tensor = entries[name]
            if tensor.is_floating_point() and tensor.element_size() == 1:
                raise ValueError(f"{name!r} is {tensor.dtype}, and has no scales that we know of")
            return tensor
