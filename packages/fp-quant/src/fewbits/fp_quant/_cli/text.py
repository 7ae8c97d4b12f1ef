"""Reads the text that users give for calibration and for perplexity."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

WINDOW = 512
MAX_TEXT_BYTES = 64 << 20
_JSON_LINES = ".jsonl", ".ndjson", ".json"


def python_manual() -> str:
    """English prose that every installation has."""
    return "".join(topics[name] for name in ("execmodel", "types", "specialnames", "compound"))


def _text_of(number: int, line: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("line 1 ", "")
        raise ValueError(
            f"line {number} is not JSON ({cause}); JSON Lines has one whole record on each line"
        ) from None
    match record:
        case str(text) | {"text": str(text)}:
            if any("\ud800" <= character <= "\udfff" for character in set(text)):
                raise ValueError(f"line {number} holds half of a surrogate pair")
            return text
    found = f"the keys {list(record)!r:.80}" if isinstance(record, dict) else f"{line!r:.80}"
    raise ValueError(f'line {number} must be a string or have a string "text", but has {found}')


def _starts_with_a_record(text: str) -> bool:
    try:
        return isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes, suffix: str) -> str:
    if len(data) > MAX_TEXT_BYTES:
        raise ValueError(f"it is over {MAX_TEXT_BYTES >> 20} MiB; only its start is needed")
    encoding = json.detect_encoding(data)
    # Without a byte order mark, it guesses "-le" or "-be" from NULs, which is right only for ASCII.
    if encoding.endswith(("-le", "-be")) or "\0" in (text := data.decode(encoding)):
        raise ValueError("it holds NUL characters; save it as UTF-8 text")
    # Files that were joined have a byte order mark at the start of each part.
    text = _unix_lines(text).lstrip("\ufeff").replace("\n\ufeff", "\n")
    if suffix.lower() in _JSON_LINES or _starts_with_a_record(text):
        lines = enumerate(text.split("\n"), 1)  # not splitlines(): a string may hold U+2028
        records = (_text_of(number, line) for number, line in lines if line.strip())
        text = _unix_lines("\n\n".join(record for record in records if record.strip()))
    if not text.strip():
        raise ValueError("it holds no text")
    return text


def read_text(name: str | os.PathLike[str]) -> str:
    """Text or JSON Lines in UTF-8, or in UTF-16 or UTF-32 with a byte order mark."""
    try:
        with Path(name).open("rb") as file:
            return _decode(file.read(MAX_TEXT_BYTES + 1), Path(name).suffix)
    except UnicodeError as error:
        raise argparse.ArgumentTypeError(f"{name}: {error}; save it as UTF-8 text") from None
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{name}: {error}") from None


def context_of(config: Any) -> int | None:
    """The most tokens that the model takes at once, if it says."""
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def windows_of(text: str, tokenizer: Any, count: int, context: int | None = None) -> Tensor:
    """The text's first ``count`` whole windows of tokens, or one short one."""
    width = min(WINDOW, context or WINDOW)
    tokens = tokenizer(text[: 64 * count * width], verbose=False).input_ids[: count * width]
    if len(tokens) < 2:
        raise ValueError("The text needs at least two tokens.")
    width = min(len(tokens), width)
    return torch.tensor(tokens[: len(tokens) // width * width]).view(-1, width)
