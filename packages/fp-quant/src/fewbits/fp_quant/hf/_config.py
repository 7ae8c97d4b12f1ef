"""FewbitsConfig, and the quantization settings in a transformers config."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from fewbits.kernels import Activations, Scheme

from .._distributed.shard import QuantizedShard
from .._internals import shard_or_self
from .._io.folder.manifest import METHOD, VERSION
from .._tensor.quantize import ScaleRule, as_scheme, check_activations, check_scale_rule
from .._tensor.quantized import QuantizedTensor
from .._validation import check_version, prefix_errors
from .._weights.choices import Plan, choose_weights, with_shared_scales
from ._internals import IS_QUANTIZED


class FewbitsConfig(QuantizationConfigMixin):
    """Makes ``from_pretrained`` quantize each weight as it is read.

    The arguments and the result are those of ``quantize_model``. A saved folder records them, but
    its shards decide each tensor's scheme.
    """

    share_scales = False  # for configs that were pickled without them
    activations: Activations | None = None

    def __init__(
        self,
        scheme: str | Scheme | Mapping[str, str | Scheme | None],
        *,
        skip: str | Iterable[str] = (),
        scales: ScaleRule = "search",
        share_scales: bool = False,
        activations: Activations | None = None,
    ) -> None:
        check_activations("FewbitsConfig", activations)
        check_scale_rule("FewbitsConfig", scales)
        self.quant_method = METHOD
        self.scheme: str | dict[str, str | None]
        if not isinstance(scheme, Mapping):
            self.scheme = str(as_scheme(scheme))
        elif scheme:
            self.scheme = {k: None if v is None else str(as_scheme(v)) for k, v in scheme.items()}
        else:
            raise ValueError("FewbitsConfig: the mapping of patterns to schemes is empty.")
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.share_scales = share_scales
        self.scales, self.activations = scales, activations

    def to_dict(self) -> dict[str, Any]:
        scheme = self.scheme
        return {
            "quant_method": METHOD,
            "version": 2 if self.activations else 1,
            # Pairs, because the order of the patterns matters and config.json sorts its keys.
            "scheme": scheme if isinstance(scheme, str) else list(map(list, scheme.items())),
            "skip": list(self.skip),
            "scales": self.scales,
            **({"share_scales": True} if self.share_scales else {}),
            **({"activations": self.activations} if self.activations else {}),
        }

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        with prefix_errors("Cannot use this quantization_config"):
            check_version(config_dict.get("version"), VERSION)
            try:
                scheme, skip, scales = (config_dict[key] for key in ("scheme", "skip", "scales"))
                scheme = dict(scheme) if type(scheme) is list else scheme
                activations = config_dict.get("activations")
                config = cls(scheme, skip=skip, scales=scales, activations=activations)
                config.share_scales = config_dict.get("share_scales") is True
            except (KeyError, TypeError) as error:
                problem = f"it has no {error}" if type(error) is KeyError else str(error)
                raise ValueError(problem) from None
        return (config, kwargs) if return_unused_kwargs else config


def plan(model: Any, config: FewbitsConfig) -> Plan:
    """What ``quantize_model`` would do to a model that from_pretrained has not filled yet."""
    # from_pretrained ties weights only after it has loaded them.
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        parent, _, attribute = target.rpartition(".")
        setattr(model.get_submodule(parent), attribute, model.get_parameter_or_buffer(source))
    result = choose_weights(model, config.scheme, config.skip, config.scales, config.activations)
    if not result.chosen:
        raise ValueError(f"This {type(model).__name__} has no weight left to quantize.")
    return with_shared_scales(model, result) if config.share_scales else result


def config_for_schemes(
    schemes: Iterable[Scheme], activations: Activations | None = None
) -> FewbitsConfig:
    """A config for weights that are quantized already, which names their commonest scheme."""
    return FewbitsConfig(collections.Counter(schemes).most_common(1)[0][0], activations=activations)


def schemes_of(tensors: Iterable[Any]) -> list[Scheme]:
    schemes = []
    for tensor in tensors:
        if isinstance(tensor, QuantizedTensor):
            schemes.append(tensor.scheme)
        elif isinstance(shard := shard_or_self(tensor), QuantizedShard):
            schemes.append(shard._whole.scheme)
    return schemes


def activations_of(tensors: Iterable[Any]) -> Activations | None:
    """The commonest format that these weights round their inputs to, if any of them does."""
    local = map(shard_or_self, tensors)
    weights = (each._rows if isinstance(each, QuantizedShard) else each for each in local)
    names = [w.activations for w in weights if isinstance(w, QuantizedTensor) and w.activations]
    return collections.Counter(names).most_common(1)[0][0] if names else None


def config_of(model: Any, tensors: Iterable[Any]) -> FewbitsConfig:
    """The config that the model was loaded with, or else one that describes these weights."""
    tensors = list(tensors)
    config = getattr(getattr(model, "config", None), "quantization_config", None)
    if not isinstance(config, FewbitsConfig):
        config = config_for_schemes(schemes_of(tensors))
    config = copy.copy(config)
    config.activations = activations_of(tensors)  # set_activations may have changed them
    return config


def is_ours(quantization: object) -> bool:
    if isinstance(quantization, dict):
        return quantization.get("quant_method") == METHOD
    return isinstance(quantization, FewbitsConfig)


def nested_configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            yield from nested_configs(inner)


def drop_quantization(config: Any) -> None:
    for each in nested_configs(config):
        vars(each).pop("quantization_config", None)
        vars(each).pop(IS_QUANTIZED, None)
