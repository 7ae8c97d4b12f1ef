"""Finds the tensors of a GGUF file, and checks each size against the file before it is used.

The gguf package's reader trusts the counts in a file, so one flipped bit can fill the memory.
"""

from __future__ import annotations

import math
import os
import struct
from typing import Any, BinaryIO, NamedTuple

import gguf

from .._validation import MAX_DIMENSIONS, is_shape

MAX_HEADER_BYTES = 100 << 20
_MAX_ARRAY_DEPTH = 8
_VALUES = gguf.GGUFValueType
_SCALARS = gguf.GGUFReader.gguf_scalar_to_np
_VALUE_BYTES = {int(kind): scalar().itemsize for kind, scalar in _SCALARS.items()}


class Entry(NamedTuple):
    name: str
    kind: Any
    shape: tuple[int, ...]
    start: int
    nbytes: int


class _Cursor:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._end, self.position = file, min(size, MAX_HEADER_BYTES), 0

    def require(self, nbytes: int) -> None:
        if self.position + nbytes > self._end:
            limit = f"the limit of {MAX_HEADER_BYTES >> 20} MiB"
            raise ValueError(f"its header runs past the end of the file, or past {limit}")

    def take(self, nbytes: int) -> bytes:
        self.require(nbytes)
        self.position += nbytes
        return self._file.read(nbytes)

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def text(self) -> bytes:
        return self.take(int.from_bytes(self.take(8), "little"))

    def skip(self, kind: int, count: int = 1, depth: int = 0) -> None:
        if kind in _VALUE_BYTES:
            self.take(count * _VALUE_BYTES[kind])
        elif kind == _VALUES.STRING:
            self.require(8 * count)
            for _ in range(count):
                self.text()
        elif kind == _VALUES.ARRAY and depth < _MAX_ARRAY_DEPTH:
            self.require(12 * count)
            for _ in range(count):
                inner, length = self.numbers("IQ")
                self.skip(inner, length, depth + 1)
        else:
            raise ValueError(f"its metadata has a value of type {kind}, {depth} arrays deep")


def _alignment(cursor: _Cursor, count: int) -> int:
    """The only metadata that finding the tensors needs. The rest is passed over."""
    alignment: int = gguf.GGUF_DEFAULT_ALIGNMENT
    for _ in range(count):
        key, (kind,) = cursor.text(), cursor.numbers("I")
        if key != b"general.alignment":
            cursor.skip(kind)
        elif kind != _VALUES.UINT32 or (alignment := cursor.numbers("I")[0]).bit_count() != 1:
            raise ValueError("its general.alignment is not a uint32 power of two")
    return alignment


def _entry(cursor: _Cursor) -> Entry:
    name, (ndim,) = cursor.text().decode(), cursor.numbers("I")
    if ndim > MAX_DIMENSIONS:
        raise ValueError(f"{name!r:.80} has {ndim} dimensions, over {MAX_DIMENSIONS}")
    shape, (code, offset) = cursor.numbers(f"{ndim}Q")[::-1], cursor.numbers("IQ")
    kind = gguf.GGMLQuantizationType(code)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if not is_shape(shape) or math.prod(shape[-1:]) % block:
        raise ValueError(f"{name!r:.80} has shape {shape}, not rows of whole {kind.name} blocks")
    return Entry(name, kind, shape, offset, math.prod(shape) // block * block_bytes)


def read_header(file: BinaryIO) -> list[Entry]:
    """Entries that lie within the file and apart, so that together they are no larger than it."""
    size = os.fstat(file.fileno()).st_size
    cursor = _Cursor(file, size)
    magic, version, tensors, settings = cursor.numbers("IIQQ")
    if magic != gguf.GGUF_MAGIC or version not in (2, 3):
        raise ValueError("it is not little-endian GGUF of version 2 or 3")
    alignment = _alignment(cursor, settings)
    entries = [_entry(cursor) for _ in range(tensors)]
    if len({entry.name for entry in entries}) < len(entries):
        raise ValueError("two of its tensors have the same name")
    free = base = cursor.position + -cursor.position % alignment
    entries = [entry._replace(start=base + entry.start) for entry in entries]
    for entry in sorted(entries, key=lambda entry: (entry.start, entry.nbytes)):
        if entry.start < free or (free := entry.start + entry.nbytes) > size:
            raise ValueError(f"{entry.name!r:.80} overlaps another tensor or the end of the file")
    return entries
