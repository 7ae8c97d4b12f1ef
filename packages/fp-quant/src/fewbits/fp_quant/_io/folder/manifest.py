"""The layouts and checksums of a whole folder, kept in its shards' metadata."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..._validation import check_version, parse_object
from .. import tensor_file

VERSION = 2
METHOD = "fewbits"
_KEY = "fewbits.fp_quant.folder"


@dataclass
class Manifest:
    quantized: dict[str, Any] = field(default_factory=dict)
    sha256: dict[str, str] = field(default_factory=dict)

    def add(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Records the tensors, and returns the entries to store for them."""
        self.quantized |= tensor_file.layouts_of(tensors)
        entries = tensor_file.entries_of(tensors)
        self.sha256 |= {name: self._checksum(name, entry) for name, entry in entries.items()}
        return entries

    def verify(self, name: str, entry: Tensor) -> None:
        if self.sha256[name] != self._checksum(name, entry):
            raise ValueError(
                f"the checksum of {name!r} does not match, so it was altered or damaged after it "
                "was saved"
            )

    def _checksum(self, name: str, entry: Tensor) -> str:
        return tensor_file.checksum(self.quantized.get(name, {}), {name: entry})

    def metadata(self) -> dict[str, str]:
        # A reader of version 1 would not apply AWQ's scales.
        has_awq = any(name.endswith(".pre_quant_scale") for name in self.sha256)
        version = 2 if has_awq else tensor_file.version_for(self.quantized)
        return {_KEY: tensor_file.canonical({"version": version, **vars(self)})}

    @staticmethod
    def find(metadata_of_shards: Iterable[dict[str, str]]) -> Manifest | None:
        texts = {metadata[_KEY] for metadata in metadata_of_shards if _KEY in metadata}
        if not texts:
            return None
        if len(texts) > 1:
            raise ValueError("its shards come from different saves, or one is damaged")
        fields = parse_object(texts.pop(), "its manifest")
        check_version(fields.get("version"), VERSION)
        match fields:
            case {"quantized": dict(quantized), "sha256": dict(sha256)} if (
                quantized.keys() <= sha256.keys()
            ):
                return Manifest(quantized, sha256)
        raise ValueError("its manifest is damaged")
