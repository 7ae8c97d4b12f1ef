"""Writes a folder's model card. The same model and options give the same bytes."""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

CARD, ORIGINAL_CARD = "README.md", "README.original.md"
_TAG, _STEPS = "fewbits", "fewbits_options"
_MAX_CARD_BYTES = 1 << 20
_INHERITED = "license", "license_name", "license_link", "language", "pipeline_tag", "library_name"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(\n|$)", re.DOTALL)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_CACHED = re.compile(r".*/models--([\w.-]+)/snapshots/\w+", re.ASCII)
_USES = {
    "fewbits": "Import `fewbits.fp_quant.hf`, and transformers' `from_pretrained` loads it.",
    "compressed-tensors": "`fewbits.fp_quant.hf.load_pretrained` loads it.",
}


def hub_name(source: str) -> str | None:
    """The model's name on the hub, unless it came from a folder of the user's own."""
    if cached := _CACHED.fullmatch(Path(source).absolute().as_posix()):
        return cached[1].replace("--", "/")
    return source if _HUB_NAME.fullmatch(source) and not Path(source).exists() else None


def _metadata(card: Path) -> dict[str, Any]:
    """The card's settings that are text or lists of text. A damaged card has none."""
    with card.open("rb") as file:
        data = file.read(_MAX_CARD_BYTES)
    text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), "replace"))
    try:
        # This loader makes only text, so Norwegian's "no" stays a language.
        found = yaml.load(match[1], yaml.BaseLoader) if (match := _FRONT_MATTER.match(text)) else {}
    except (yaml.YAMLError, RecursionError):
        return {}
    return {
        key: value
        for key, value in (found.items() if isinstance(found, dict) else ())
        if all(isinstance(each, str) for each in (value if isinstance(value, list) else [value]))
    }


def _code_block(lines: Iterable[str]) -> str:
    """Indented, so that nothing in it can end it."""
    shown = ("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)
    return "\n".join(f"    {line}" for line in shown)


def write_card(
    folder: Path, source: str, format: str, kinds: Iterable[object], options: str
) -> None:
    """``kinds`` describes each quantized weight. A card in the folder is taken as the source's."""
    card = folder / CARD
    old: Mapping[str, Any] = _metadata(card) if card.exists() else {}
    is_ours = isinstance(old.get(_STEPS), list)
    if card.exists() and not is_ours:
        card.replace(folder / ORIGINAL_CARD)
    steps = [*(old[_STEPS] if is_ours else ()), options]
    settings = {"library_name": "transformers"} | {k: old[k] for k in _INHERITED if k in old}
    base = old.get("base_model") if is_ours else hub_name(source)
    origin = "a model"
    if isinstance(base, str) and _HUB_NAME.fullmatch(base):
        relation = "finetune" if any("--adapter" in step.split() for step in steps) else "quantized"
        settings |= {"base_model": base, "base_model_relation": relation}
        origin = f"[`{base}`](https://huggingface.co/{base})"
    settings |= {"tags": sorted({_TAG, format}), _STEPS: steps}
    counts = collections.Counter(map(str, kinds))
    parts = [
        f"---\n{yaml.safe_dump(settings, sort_keys=False, width=_MAX_CARD_BYTES)}---",
        "# Quantized with fewbits",
        f"This is {origin} in the {format} format. {_USES[format]}",
        "\n".join(["| Scheme | Weights |", "| --- | --- |"])
        + "".join(f"\n| {kind} | {count} |" for kind, count in sorted(counts.items())),
        "These options made it:",
        _code_block(steps),
    ]
    if (folder / ORIGINAL_CARD).exists():
        parts.append(f"[The original model's card]({ORIGINAL_CARD}) has its uses and its terms.")
    card.write_text("\n\n".join(parts) + "\n", "utf-8", newline="\n")
