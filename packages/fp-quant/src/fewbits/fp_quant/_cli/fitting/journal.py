"""Keeps calibrated weights on the disk, so that they take no memory and survive a kill."""

from __future__ import annotations

import json
from pathlib import Path

from ..._calibration.progress import Note, Progress
from ..._io import tensor_file
from ..._io.paths import replacing_file
from ..._tensor.quantized import QuantizedTensor

VERSION, _INDEX = 1, "progress.json"


class Journal(Progress):
    """A folder with a file for each weight, numbered in the order of the index.

    The index is replaced last, so it lists only whole files, and all of a step's or none.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._numbers: dict[str, int] = {}
        if (folder / _INDEX).exists():
            try:
                self._read_index()
            except (ValueError, TypeError, KeyError, FileNotFoundError) as error:
                raise ValueError(
                    f"Cannot resume from {str(folder)!r}: {str(error).rstrip('.')}. "
                    "Delete that folder to start again."
                ) from error

    def _read_index(self) -> None:
        index = json.loads((self._folder / _INDEX).read_bytes())
        if index["version"] != VERSION:
            raise ValueError(f"it has version {index['version']!r}, and we read {VERSION}")
        self.is_chain = bool(index["is_chain"])
        for number, (name, reason, amax) in enumerate(index["weights"]):
            self.notes[name], self._numbers[name] = Note(str(reason), float(amax)), number
            self.weight(name)  # damage must show now, and not after more hours of work

    def _path(self, name: str) -> Path:
        return self._folder / f"{self._numbers[name]}.safetensors"

    def add(self, weights: dict[str, QuantizedTensor], notes: dict[str, Note]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for name, weight in weights.items():
            self.notes[name], self._numbers[name] = notes[name], len(self._numbers)
            tensor_file.write(self._path(name), tensor_file.Contents({name: weight}, {}, []))
        rows = [[name, *note] for name, note in self.notes.items()]
        index = {"version": VERSION, "is_chain": self.is_chain, "weights": rows}
        with replacing_file(self._folder / _INDEX) as temporary:
            temporary.write_text(json.dumps(index), "utf-8")

    def weight(self, name: str) -> QuantizedTensor:
        weight = tensor_file.read(self._path(name)).tensors[name]
        if not isinstance(weight, QuantizedTensor):
            raise ValueError(f"{name!r} is not quantized in {str(self._path(name))!r}.")
        return weight
