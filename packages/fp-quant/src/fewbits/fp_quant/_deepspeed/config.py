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
    shards the layer with FSDP2 among that many ranks, which must divide the world size. Offloading
    and ``target_mods`` must keep their defaults.
    """

    lora_r: int = 64
    lora_alpha: float = 16.0
    base_weight_sharding: int = 1
    offload: bool = False
    offload_ratio: float = 0.0
    delay_lora_init: bool = False
    target_mods: list[str] = field(default_factory=lambda: list(_LLAMA_PROJECTIONS))


def check_lora_config(config: LoRAConfig) -> None:
    if type(config.lora_r) is not int or config.lora_r < 1:
        raise ValueError(f"LoRAConfig: lora_r must be a positive int, not {config.lora_r!r}.")
    if (shards := config.base_weight_sharding) != 1 and (type(shards) is not int or shards < 1):
        raise ValueError(
            f"LoRAConfig: base_weight_sharding must be a positive int, not {shards!r}."
        )
    for option in "offload", "offload_ratio", "target_mods":
        value, default = getattr(config, option), getattr(LoRAConfig(), option)
        if value != default:
            raise NotImplementedError(
                f"LoRAConfig: {option}={value!r} is not supported. Leave it at {default!r}."
            )
