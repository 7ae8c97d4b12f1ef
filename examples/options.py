"""The command line of train_llama.py."""

from __future__ import annotations

import argparse
import hashlib
import io
import json
import math
import os
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from fewbits.scaling_meta import Float8Linear

HEAD_WIDTH = 32
LARGEST_TEXT = 1 << 30
# A run can be resumed with other values of all the options but these and the text.
_FIXED = "width", "layers", "length", "batch", "lr", "dropout", "recipe", "seed"
_DTYPES = "float32", "bfloat16"


def read_text(name: str) -> bytes:
    """The text in UTF-8, whatever encoding, line ends and form of accents an editor gave it."""
    try:
        with Path(name).open("rb") as file:
            data = file.read(LARGEST_TEXT + 1)
        if len(data) > LARGEST_TEXT:
            raise ValueError("it is over 1 GiB, and every rank would hold it whole")
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        if "\0" in text:
            raise UnicodeError("it holds NUL characters")
    except (OSError, ValueError) as error:
        advice = "; save it as UTF-8 text" if isinstance(error, UnicodeError) else ""
        raise argparse.ArgumentTypeError(f"{name}: {error}{advice}") from None
    return unicodedata.normalize("NFC", text.replace("\ufeff", "")).rstrip().encode()


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def recipe(name: str) -> str:
    try:
        return Float8Linear(1, 1, device="meta", recipe=name).recipe
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).partition(": ")[2]) from None


def parse(description: str, arguments: list[str] | None) -> argparse.Namespace:
    ranks, has_gpu = int(os.environ.get("WORLD_SIZE", 1)), torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=description)

    def add(name: str, default: Any, meaning: str, **more: Any) -> None:
        more.setdefault("type", type(default))
        parser.add_argument(name, default=default, help=f"{meaning} (%(default)s)", **more)

    parser.add_argument("--out", type=Path, required=True, help="a folder that all machines share")
    parser.add_argument("--text", type=read_text, metavar="FILE", help="(Python's own manual)")
    add("--steps", 100, "the step to stop at", type=positive)
    add("--save-every", 25, "steps between checkpoints", type=positive)
    add("--log-every", 10, "steps between lines of output", type=positive)
    add("--tp", 1 if ranks % 2 else 2, "ranks that split each layer", type=positive)
    add("--dtype", "bfloat16" if has_gpu else "float32", "of activations", choices=_DTYPES)
    add("--timeout", 10.0, "minutes to wait for a silent rank")
    add("--prompt", "The ", "what the trained model continues")
    add("--width", 128, f"of the model, in heads of {HEAD_WIDTH}", type=positive)
    add("--layers", 2, "of the model", type=positive)
    add("--length", 64, "bytes in a sample", type=positive)
    add("--batch", 32, "samples in a step, over all ranks", type=positive)
    add("--lr", 4e-3, "the peak learning rate")
    add("--dropout", 0.1, "the rate in each MLP")
    add("--recipe", "delayed", "an FP8 recipe, nvfp4 or mxfp4", type=recipe)
    add("--seed", 0, "of weights, batches and masks")
    options = parser.parse_args(arguments)
    if options.text is None:
        options.text = "".join(topics[name] for name in sorted(topics)).encode()

    tp, least = options.tp, 10 * (options.length + 1)
    requirements = {
        "This example needs torch 2.8 or later": torch.__version__ >= "2.8",
        f"--tp must divide the {ranks} ranks": ranks % tp == 0,
        f"--batch must be a multiple of ranks / tp, {ranks // tp}": options.batch * tp % ranks == 0,
        f"--width must be a multiple of {HEAD_WIDTH * tp}": options.width % (HEAD_WIDTH * tp) == 0,
        f"--text must hold {least} bytes or more": len(options.text) >= least,
        "--lr and --timeout must be above 0": all(
            0 < value < math.inf for value in (options.lr, options.timeout)
        ),
        "--dropout must be at least 0 and below 1": 0 <= options.dropout < 1,
        "--prompt must not be empty": options.prompt,
        "--out must be a folder": options.out.is_dir() or not options.out.exists(),
    }
    for requirement, met in requirements.items():
        if not met:
            parser.error(f"{requirement}.")
    return options


def settings_of(options: argparse.Namespace) -> dict[str, Any]:
    text = f"of {len(options.text)} bytes (SHA-256 {hashlib.sha256(options.text).hexdigest()[:16]})"
    return {name: getattr(options, name) for name in _FIXED} | {"text": text}
