"""A checkpoint together with the empty model that it fills."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from .._io.folder import files
from .._io.folder.reader import Checkpoint
from ._config import drop_quantization, nested_configs
from ._internals import (
    ATTENTION,
    EXPERTS,
    build_model,
    dtype_overrides,
    patterns_that_may_be_missing,
)

_NAMES_SHOWN = 3
# transformers makes an object for each of these before it looks at any weight.
# A name must say that it counts them: "width_per_layer" and "head_layers" hold sizes.
_COUNT = r"(?!.*per_)((.*_)?(num|n)_.*|.*coder_layers|(.*_)?depths?)"
_COUNT_LIMITS = {"layers?|blocks|depths?": 1024, "experts": 1 << 14, "labels": 1 << 18}


def loaded_dtype(model: Any, name: str) -> torch.dtype:
    """What from_pretrained casts this tensor to: the config's dtype, with some layers in fp32."""
    dtypes = dtype_overrides(model).items()
    kept = (dtype for glob, dtype in dtypes if re.search(glob.replace("*", ".*"), name))
    dtype: torch.dtype = next(kept, model.get_parameter_or_buffer(name).dtype)
    return dtype


def _check_counts(value: object, key: str = "") -> None:
    if isinstance(value, dict) and key != "label2id":  # whose keys are data, not settings
        for name, inner in value.items():
            _check_counts(inner, name)
    elif isinstance(value, list):
        for inner in value:
            _check_counts(inner, key)
    elif isinstance(value, int) and re.fullmatch(_COUNT, key):
        for things, limit in _COUNT_LIMITS.items():
            if value > limit and re.fullmatch(f"(.*_)?({things})", key):
                raise ValueError(f"{key} is {value}, which is over the limit of {limit}.")


def _read_config(folder: Path, trust_remote_code: bool) -> Any:
    """Without its quantization config, since we read the weights ourselves."""
    files.check_loadable_json(folder / files.CONFIG)
    whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    drop_quantization(whole)
    for config in nested_configs(whole):
        # Other values name kernels that transformers would download and run.
        for choice in ATTENTION, EXPERTS:
            if not trust_remote_code and vars(config).get(choice) not in ("eager", "sdpa"):
                setattr(config, choice, None)
    return whole


def _build(config: Any, trust_remote_code: bool) -> Any:
    if not (isinstance(config.architectures, list) and config.architectures):
        raise ValueError('"architectures" must list the class, as in ["LlamaForCausalLM"].')
    architecture = config.architectures[0]
    for auto, code in (getattr(config, "auto_map", None) or {}).items():
        if trust_remote_code and str(code).endswith(f".{architecture}"):
            return getattr(transformers, auto).from_config(config, trust_remote_code=True)
    kind: Any = getattr(transformers, str(architecture), None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        advice = (
            "A model's own code runs only with --trust-remote-code."
            if getattr(config, "auto_map", None)
            else 'Correct "architectures", or upgrade transformers.'
        )
        raise ValueError(f"transformers has no architecture {architecture!r}. {advice}")
    return build_model(kind, config)


class Source:
    def __init__(
        self,
        model: str | os.PathLike[str],
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        self.name, self.trust_remote_code = os.fspath(model), trust_remote_code
        self.folder = files.locate(model, allow_pickle)
        if (self.folder / "adapter_config.json").is_file():
            raise ValueError(
                f"{self.name!r} holds a PEFT adapter, which transformers would apply and we would "
                "not. Merge it, or move its files to another folder."
            )
        self.checkpoint = Checkpoint.of_folder(self.folder, allow_pickle)
        settings = self.checkpoint.config
        is_known = str(settings.get("model_type")) in transformers.CONFIG_MAPPING
        if "auto_map" in settings and not (is_known or trust_remote_code):
            raise ValueError(
                f"{self.name!r} needs its own Python code. Read that code, then pass "
                "--trust-remote-code or trust_remote_code=True."
            )
        with self.reading(files.CONFIG):
            _check_counts(settings)
            self.config = _read_config(self.folder, trust_remote_code)
            with torch.device("meta"):
                self.skeleton = _build(self.config, trust_remote_code)
        self._shapes = {name: tensor.shape for name, tensor in self.skeleton.state_dict().items()}

    @contextlib.contextmanager
    def reading(self, part: str) -> Iterator[None]:
        """Names the part in any error. Given a bad value, transformers raises all types."""
        try:
            yield
        except Exception as error:
            raise ValueError(
                f"Cannot use the {part} of {self.name!r}: {type(error).__name__}: {error}"
            ) from error

    def tokenizer(self) -> Any:
        with self.reading("tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.folder, config=self.config, trust_remote_code=self.trust_remote_code
            )
        # Without its files, transformers makes one that knows only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise FileNotFoundError(f"{self.name!r} has no tokenizer.")
        return tokenizer

    def as_loaded(self, name: str, weight: Tensor) -> Tensor:
        """Casts to the dtype that config.json names, which may differ from the file's."""
        if weight.is_floating_point() and self.checkpoint.dtype_name:
            return weight.to(loaded_dtype(self.skeleton, name))
        return weight

    def checked(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Passes the tensors on, and raises unless they fill the model."""
        seen = set()
        for name, tensor in tensors:
            if tensor.shape != self._shapes.get(name, tensor.shape):
                raise ValueError(
                    f"{name!r} has shape {tuple(tensor.shape)} in {self.name!r}, but its "
                    f"config.json implies {tuple(self._shapes[name])}."
                )
            seen.add(name)
            yield name, tensor
        state = self.skeleton.state_dict(keep_vars=True)
        filled = {id(state[name]) for name in seen & state.keys()}
        optional = [*patterns_that_may_be_missing(self.skeleton), "num_batches_tracked$"]
        if missing := [
            name
            for name, value in state.items()
            if id(value) not in filled and not any(re.search(each, name) for each in optional)
        ]:
            shown = ", ".join(map(repr, missing[:_NAMES_SHOWN]))
            raise ValueError(
                f"{self.name!r} lacks {len(missing)} of the weights of a "
                f"{type(self.skeleton).__name__}, such as {shown}."
            )
