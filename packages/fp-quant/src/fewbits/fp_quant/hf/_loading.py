"""Loads a transformers model from a folder in any layout that we know."""

from __future__ import annotations

import contextlib
import copy
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from fewbits.kernels import Scheme

from .._io.folder import files
from .._io.folder.reader import Checkpoint, check_settings
from .._weights import smoothing
from ._config import (
    activations_of,
    config_for_schemes,
    drop_quantization,
    nested_configs,
    schemes_of,
)
from ._internals import (
    ATTENTION,
    EXPERTS,
    build_model,
    dtype_overrides,
    patterns_that_may_be_missing,
)
from ._model_patches import restore_model
from ._names import Incoming, add_pre_quant_scales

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
    """A checkpoint together with the empty model that it fills."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        self.name, self.trust_remote_code = os.fspath(model), trust_remote_code
        self.folder = self.tokenizer_folder = files.locate(model, allow_pickle, check_settings)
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
            self.build_skeleton()

    def build_skeleton(self) -> None:
        with torch.device("meta"):
            self.skeleton = _build(self.config, self.trust_remote_code)
        add_pre_quant_scales(self.checkpoint, self.skeleton)

    def incoming(self) -> Incoming:
        return Incoming(self.checkpoint, self.skeleton)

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
                self.tokenizer_folder, config=self.config, trust_remote_code=self.trust_remote_code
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
        state = self.skeleton.state_dict(keep_vars=True)
        seen = set()
        for name, tensor in tensors:
            if tensor.shape != state.get(name, tensor).shape:
                raise ValueError(
                    f"{name!r} has shape {tuple(tensor.shape)} in {self.name!r}, but its "
                    f"config.json implies {tuple(state[name].shape)}."
                )
            seen.add(name)
            yield name, tensor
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

    def load(
        self, dtype: torch.dtype | None = None, tensors: Iterable[tuple[str, Tensor]] | None = None
    ) -> Any:
        """``tensors`` take the place of the checkpoint's."""
        config = copy.deepcopy(self.config)
        state = dict(self.checked(tensors or self.incoming()))
        pre_quant_scales = {n: state.pop(n) for n in list(state) if smoothing.is_scale(n)}
        schemes = schemes_of(state.values())
        quantization = config_for_schemes(
            schemes or [Scheme.parse("nvfp4")], activations_of(state.values())
        )
        # The plug-in also keeps transformers from converting the names a second time.
        config.quantization_config = quantization.to_dict()
        # Given tensors and not a folder, transformers finds nothing else to unpickle or import.
        model, notes = type(self.skeleton).from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=dtype or "auto",
            use_kernels=False,
            output_loading_info=True,
        )
        if unused := notes["unexpected_keys"]:
            warnings.warn(
                f"The model that the config.json of {self.name!r} describes has no place for "
                f"{len(unused)} of its tensors, such as {min(unused)!r}.",
                stacklevel=3,
            )
        smoothing.add_scales(model, pre_quant_scales)
        for name, scale in pre_quant_scales.items():
            model.get_buffer(name).copy_(scale)
        if not schemes:
            restore_model(model)
        model.name_or_path = model.config.name_or_path = self.name
        if model.can_generate() and (self.folder / "generation_config.json").is_file():
            with self.reading("generation_config.json"):
                model.generation_config = transformers.GenerationConfig.from_pretrained(self.folder)
        return model


def load_pretrained(
    model: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Loads a quantized checkpoint onto our kernels, on the CPU.

    It may be ours, or in the layout of compressed-tensors, ModelOpt, DeepSeek or gpt-oss. ``model``
    is a folder or a name on the hub, and its config chooses the class. No weight is quantized
    again, and inputs are rounded as the checkpoint says. What it has and we do not use, such as
    scales for the KV cache, draws a warning. A missing or misshapen weight and a layout that we
    cannot run raise ValueError. ``dtype`` defaults to the checkpoint's.
    """
    return Source(model, trust_remote_code).load(dtype)
