"""load_pretrained, which loads a folder in any layout that we know."""

from __future__ import annotations

import copy
import os
import warnings
from typing import Any

import torch
import transformers

from fewbits.kernels import Scheme

from .._tensor.quantized import QuantizedTensor
from ._config import config_for_schemes
from ._names import Incoming
from ._own_methods import restore_model
from ._source import Source


def load_source(source: Source, dtype: torch.dtype | None = None) -> Any:
    checkpoint, config = source.checkpoint, copy.deepcopy(source.config)
    state = dict(source.checked(Incoming(checkpoint, source.skeleton)))
    schemes = [tensor.scheme for tensor in state.values() if isinstance(tensor, QuantizedTensor)]
    # The plug-in also keeps transformers from converting the names a second time.
    config.quantization_config = config_for_schemes(schemes or [Scheme.parse("nvfp4")]).to_dict()
    # Given tensors and not a folder, transformers finds nothing else to unpickle or import.
    model, notes = type(source.skeleton).from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=dtype or "auto",
        use_kernels=False,
        output_loading_info=True,
    )
    if unused := notes["unexpected_keys"]:
        warnings.warn(
            f"The model that the config.json of {source.name!r} describes has no place for "
            f"{len(unused)} of its tensors, such as {min(unused)!r}.",
            stacklevel=3,
        )
    if not schemes:
        restore_model(model)
    model.name_or_path = model.config.name_or_path = source.name
    if model.can_generate() and (source.folder / "generation_config.json").is_file():
        with source.reading("generation_config.json"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(source.folder)
    return model


def load_pretrained(
    model: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Loads a compressed-tensors, DeepSeek FP8 or fewbits checkpoint onto our kernels, on the CPU.

    ``model`` is a folder or a name on the hub, and its config chooses the class. No weight is
    quantized again, and activations are not quantized at all. A missing or misshapen weight and a
    layout that we cannot run raise ValueError. ``dtype`` defaults to the checkpoint's.
    """
    return load_source(Source(model, trust_remote_code), dtype)
