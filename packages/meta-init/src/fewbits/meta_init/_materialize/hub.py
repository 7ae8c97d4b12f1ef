"""Downloads a checkpoint from the Hugging Face hub, into the cache that transformers uses."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from .checkpoint import CONFIG, INDEX, WHOLE, shards_of

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def locate(checkpoint: str | os.PathLike[str], extra_files: Sequence[str]) -> Path:
    """As in ``from_pretrained``, a path that exists wins over a name on the hub."""
    is_name = (
        isinstance(checkpoint, str)
        and _NAME.fullmatch(checkpoint)
        and not checkpoint.lower().endswith((".safetensors", ".json"))
        and not os.path.lexists(checkpoint)
    )
    return _download(str(checkpoint), extra_files) if is_name else Path(checkpoint)


def _download(name: str, extra_files: Sequence[str]) -> Path:
    problem = f"materialize_module: there is no file or folder {name!r}"
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        raise FileNotFoundError(
            f"{problem}. To download a model of that name, install huggingface_hub."
        ) from error
    try:
        try:
            path = Path(hf_hub_download(name, WHOLE))
        except errors.EntryNotFoundError:
            path = Path(hf_hub_download(name, INDEX))
        commit = path.parent.name  # so that an upload meanwhile cannot mix two checkpoints
        for shard in shards_of(path) if path.name == INDEX else ():
            hf_hub_download(name, shard, revision=commit)
        for optional in CONFIG, *extra_files:
            with contextlib.suppress(errors.EntryNotFoundError):
                hf_hub_download(name, optional, revision=commit)
    except (OSError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        raise FileNotFoundError(
            f"{problem}, and no safetensors checkpoint of that name could be downloaded: {error}"
        ) from error
    return path
