"""Reads the files and data sets that users give for calibration and evaluation."""

from __future__ import annotations

import argparse
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .records import Record, is_message, record_of

Text = str | Iterable[Record]
MAX_TEXT_BYTES = 64 << 20
_JSON = ".jsonl", ".ndjson", ".json"
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".xz": "xz"}
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_BUILDERS = {".parquet": "parquet", ".arrow": "arrow", ".txt": "text"}
_BUILDERS |= dict.fromkeys(_JSON, "json") | dict.fromkeys(_SEPARATORS, "csv")
_SETTING = re.compile(r":(column|split|subset)=")
_VISIBLE = re.compile(r"\S")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _values(text: str) -> Iterator[tuple[str, object]]:
    """Each JSON value and its line. ``datasets`` names no line, and refuses some valid records."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _VISIBLE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"what starts on line {line} is not JSON ({error})") from None
        if isinstance(value, list) and not all(map(is_message, value)):
            where = f" on line {line}" * (line > 1)
            yield from ((f"item {number}{where}", each) for number, each in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _starts_with_a_record(text: str) -> bool:
    try:
        return isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def _start_of(path: Path, compression: str | None) -> bytes:
    """Up to a byte past the limit."""
    with path.open("rb") as file:
        if compression is None:
            return file.read(MAX_TEXT_BYTES + 1)
        from fsspec.compression import compr

        if compression not in compr:
            raise ValueError("reading it needs the package zstandard")
        try:
            return bytes(compr[compression](file, mode="r").read(MAX_TEXT_BYTES + 1))
        except Exception as error:  # each codec has its own
            raise ValueError(error) from None


def _decode(data: bytes, suffix: str, columns: list[str]) -> Text:
    if len(data) > MAX_TEXT_BYTES:
        raise ValueError(f"it is over {MAX_TEXT_BYTES >> 20} MiB; only its start is needed")
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    # Without a byte order mark it guesses UTF-16 from NULs, which is right only for ASCII.
    if "\0" in text or json.detect_encoding(data).endswith(("-le", "-be")):
        raise UnicodeError("it holds NUL characters")
    # Files that were joined have a byte order mark at the start of each part.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n")
    if suffix in _JSON or columns or _starts_with_a_record(text):
        records = [record_of(value, place, columns) for place, value in _values(text)]
        if len(texts := [each for each in records if isinstance(each, str)]) < len(records):
            return records
        text = "\n\n".join(filter(str.strip, texts))
    if not text.strip():
        raise ValueError("it holds no text")
    return text


@dataclass(frozen=True)
class _Stream:
    """The records of a data set, which are read only as far as they are needed."""

    name: str
    rows: Iterable[Any]
    columns: list[str]

    def __iter__(self) -> Iterator[Record]:
        try:
            for number, row in enumerate(self.rows, 1):
                yield record_of(row, f"row {number}", self.columns)
        except Exception as error:  # each format's reader has its own
            raise ValueError(f"{self.name}: {error}") from None


def _splits(path: Path, kind: str, subset: str | None) -> Any:
    import datasets

    if path.is_file():
        # It takes a pattern, in which brackets and stars would not stand for themselves.
        files = datasets.data_files.DataFilesList([str(path.absolute())], [()])
        options = {"sep": _SEPARATORS[kind], "na_filter": False} if kind in _SEPARATORS else {}
        return datasets.load_dataset(
            _BUILDERS[kind], data_files={"train": files}, streaming=True, **options
        )
    if any((path / each).is_file() for each in ("state.json", "dataset_dict.json")):
        saved = datasets.load_from_disk(path)
        return saved if isinstance(saved, dict) else {"train": saved}
    return datasets.load_dataset(path.as_posix(), subset, streaming=True)


def _rows(path: Path, kind: str, settings: dict[str, str], splits: tuple[str, ...]) -> Any:
    try:
        found = _splits(path, kind, settings.get("subset"))
    except ModuleNotFoundError as error:
        raise ValueError(f"{error}. Install fewbits-fp-quant[hf]") from None
    except Exception as error:  # each format's reader has its own
        advice = " Add :subset=NAME to the name." * ("Config name is missing" in str(error))
        raise ValueError(f"{error}{advice}") from None
    only = [*found] if len(found) == 1 else []
    for split in [settings["split"]] if "split" in settings else [*splits, *only]:
        if split in found:
            return found[split]
    raise ValueError(f"it has the splits {[*map(str, found)]}. Add :split=NAME with one of them")


def _is_for_datasets(path: Path, kind: str, is_table: bool) -> bool:
    if not path.exists():  # a mistyped file name must not be sent to the hub
        is_name = _HUB_NAME.fullmatch(path.as_posix()) and kind not in _BUILDERS
        return bool(is_name) and not path.parent.exists()
    return path.is_dir() or kind in (".parquet", ".arrow") or (kind in _SEPARATORS and is_table)


def read_text(
    name: str | os.PathLike[str], splits: tuple[str, ...] = ("train", "validation")
) -> Text:
    """A file, a folder or a name on the hub, followed by any of :column=, :split= and :subset=.

    Of a data set, it takes the first of ``splits`` that exists.
    """
    name = os.fspath(name)
    location, *rest = [name] if os.path.exists(name) else _SETTING.split(name)  # noqa: PTH110
    path, settings = Path(location), dict(zip(rest[::2], rest[1::2], strict=True))
    columns = settings["column"].split(",") if "column" in settings else []
    compression = _COMPRESSIONS.get(path.suffix.lower())
    kind = (Path(path.stem) if compression else path).suffix.lower()
    try:
        if path.is_file() and settings.keys() - {"column"}:
            raise ValueError("a single file has no splits or subsets")
        if not _is_for_datasets(path, kind, bool(columns or compression)):
            data = _start_of(path, compression)
            can_stream = kind in _JSON or (compression and kind in _BUILDERS)
            if len(data) <= MAX_TEXT_BYTES or not can_stream:
                return _decode(data, kind, columns)
            del data
        stream = _Stream(location, _rows(path, kind, settings, splits), columns)
        if not any(isinstance(each, tuple) or each.strip() for each in stream):
            raise ValueError("it holds no text")
        return stream
    except UnicodeError as error:
        raise argparse.ArgumentTypeError(f"{location}: {error}; save it as UTF-8 text") from None
    except (OSError, ValueError) as error:
        cause = str(error).removeprefix(f"{location}: ")
        raise argparse.ArgumentTypeError(f"{location}: {cause}") from None


def read_test_text(name: str) -> Text:
    """Prefers the splits that calibration does not take."""
    return read_text(name, ("test", "validation", "train"))
