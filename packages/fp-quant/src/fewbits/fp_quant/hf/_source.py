"""A checkpoint together with the empty model that it fills."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from .._folder import files
from .._folder.reader import Checkpoint

_NAMES_SHOWN = 3


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            yield from _configs(inner)


def _build(config: Any, trust_remote_code: bool) -> Any:
    architecture = (config.architectures or [None])[0]
    for auto, code in (getattr(config, "auto_map", None) or {}).items():
        if trust_remote_code and str(code).endswith(f".{architecture}"):
            return getattr(transformers, auto).from_config(config, trust_remote_code=True)
    kind: Any = getattr(transformers, str(architecture), None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise ValueError(
            f"config.json names the architecture {architecture!r}, which transformers does not "
            "have. A model's own code runs only with --trust-remote-code."
        )
    return kind._from_config(config)


class Source:
    def __init__(
        self,
        model: str | os.PathLike[str],
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        self.name, self.trust_remote_code = os.fspath(model), trust_remote_code
        self.folder = files.locate(model, allow_pickle)
        self.checkpoint = Checkpoint.of_folder(self.folder, allow_pickle)
        settings = self.checkpoint.config
        is_known = str(settings.get("model_type")) in transformers.CONFIG_MAPPING
        if "auto_map" in settings and not (is_known or trust_remote_code):
            raise ValueError(
                f"{self.name!r} needs its own Python code. Read that code, then pass "
                "--trust-remote-code or trust_remote_code=True."
            )
        self.config = transformers.AutoConfig.from_pretrained(
            self.folder, trust_remote_code=trust_remote_code
        )
        for config in _configs(self.config):
            vars(config).pop("quantization_config", None)
            # Other values name kernels that transformers would download and run.
            for choice in "_attn_implementation_internal", "_experts_implementation_internal":
                if not trust_remote_code and vars(config).get(choice) not in ("eager", "sdpa"):
                    setattr(config, choice, None)
        with torch.device("meta"):
            self.skeleton = _build(self.config, trust_remote_code)
        self._shapes = {name: tensor.shape for name, tensor in self.skeleton.state_dict().items()}

    def tokenizer(self) -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            self.folder, config=self.config, trust_remote_code=self.trust_remote_code
        )
        # Without its files, transformers makes one that knows only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise FileNotFoundError(f"{self.name!r} has no tokenizer.")
        return tokenizer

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
        parameters = dict(self.skeleton.named_parameters(remove_duplicate=False))
        filled = {id(parameters[name]) for name in seen & parameters.keys()}
        if missing := [name for name, value in parameters.items() if id(value) not in filled]:
            shown = ", ".join(map(repr, missing[:_NAMES_SHOWN]))
            raise ValueError(
                f"{self.name!r} lacks {len(missing)} of the weights of a "
                f"{type(self.skeleton).__name__}, such as {shown}."
            )
