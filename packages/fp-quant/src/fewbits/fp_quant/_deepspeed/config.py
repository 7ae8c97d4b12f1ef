"""DeepSpeed's settings. They are mutable, so they are checked when they are used."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

_LLAMA_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass
class QuantizationConfig:
    """``q_bits`` of 4, 6, 8 or 12 selects E2M1, E3M2, E4M3 or E4M7.

    ``mantissa_bits`` selects E5M2 (8 bits, 2) or E2M3 (6 bits, 3) instead. Each ``group_size``
    consecutive values share one fp32 multiplier. Only data in ``source_dtype`` is quantized.
    """

    q_bits: int = 8
    mantissa_bits: int | None = None
    group_size: int = 512
    q_dtype: torch.dtype = torch.uint8
    source_dtype: torch.dtype = torch.bfloat16


@dataclass
class LoRAConfig:
    """Adapters of rank ``lora_r``, scaled by ``lora_alpha / lora_r``.

    With ``delay_lora_init`` the caller runs the layer's ``init_lora()``. ``base_weight_sharding``
    shards the layer with FSDP2 among that many ranks, which must divide the world size.

    ``offload`` keeps every base weight in the CPU's memory between uses. An ``offload_ratio`` above
    0 does so for that share of the weights that are built with this config. ``target_mods`` gives
    adapters only to layers whose names contain one of its strings.
    """

    lora_r: int = 64
    lora_alpha: float = 16.0
    base_weight_sharding: int = 1
    offload: bool = False
    offload_ratio: float = 0.0
    delay_lora_init: bool = False
    target_mods: list[str] = field(default_factory=lambda: list(_LLAMA_PROJECTIONS))


def _check_lora_config(config: LoRAConfig) -> None:
    if type(config.lora_r) is not int or config.lora_r < 1:
        raise ValueError(f"LoRAConfig: lora_r must be a positive int, not {config.lora_r!r}.")
    if (shards := config.base_weight_sharding) != 1 and (type(shards) is not int or shards < 1):
        raise ValueError(
            f"LoRAConfig: base_weight_sharding must be a positive int, not {shards!r}."
        )
    if not isinstance(config.offload_ratio, int | float) or not 0 <= config.offload_ratio <= 1:
        raise ValueError(
            f"LoRAConfig: offload_ratio must be from 0 to 1, not {config.offload_ratio!r}."
        )
    targets = config.target_mods
    if not isinstance(targets, list | tuple | set) or not all(isinstance(t, str) for t in targets):
        raise ValueError(f"LoRAConfig: target_mods must be a list of strings, not {targets!r}.")


def check_configs(operation: str, lora: object, quantization: object) -> None:
    for config, kind in (lora, LoRAConfig), (quantization, QuantizationConfig):
        if config is not None and not isinstance(config, kind):
            raise ValueError(f"{operation}: expected a {kind.__name__}, not {config!r}.")
    if isinstance(lora, LoRAConfig):
        _check_lora_config(lora)


def has_own_targets(config: LoRAConfig) -> bool:
    return set(config.target_mods) != set(_LLAMA_PROJECTIONS)


def is_target(config: LoRAConfig, name: str) -> bool:
    """A layer that is the whole model has no name to be judged by."""
    return not name or any(target in f"{name}." for target in config.target_mods)


def is_next_offloaded(config: LoRAConfig, weights: int) -> bool:
    """Layers are built one by one, so the config counts those before, to keep up its ratio."""
    if not config.offload_ratio:
        return config.offload
    built, offloaded = vars(config).get("_counts", (0, 0))
    is_due = bool(offloaded < config.offload_ratio * (built + weights))
    vars(config)["_counts"] = built + weights, offloaded + weights * is_due
    return is_due
