"""Runs PEFT's initializations that read or rewrite a base weight, such as PiSSA and OLoRA."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._internals import own_parameters
from ..._slots import Slot, slots_of
from ..._tensor.quantize import quantize_weight
from ..._tensor.quantized import QuantizedTensor
from ..._weights.smoothing import check_unscaled
from .._internals import move_adapter_to_base_layer


def adapted_weights(layer: Any) -> list[tuple[Slot, QuantizedTensor]]:
    only = getattr(layer, "parameter_name", None)  # set where one stack of experts is adapted
    return [
        (slot, slot.tensor)
        for slot in slots_of(layer.get_base_layer(), "PEFT")
        if isinstance(slot.tensor, QuantizedTensor)
        and slot.is_parameter
        and only in (None, slot.name)
    ]


def _put(slot: Slot, parameter: Any) -> None:
    # Not setattr, which PEFT's low_cpu_mem_usage redirects to the meta device.
    own_parameters(slot.module)[slot.attribute] = parameter


def _quantized_like(weight: QuantizedTensor, values: Tensor) -> Tensor:
    subject = "PEFT: the base weight that this initialization leaves"
    new = quantize_weight(values, weight.scheme, "search", weight._transposed, subject, "")
    return nn.Parameter(weight._with(new.packed), requires_grad=False)


@contextlib.contextmanager
def _writable_base(layer: Any, dtype: torch.dtype | None) -> Iterator[None]:
    """Unquantized weights for the block. Those that it changes are quantized again."""

    def values(weight: Any) -> Tensor:
        dense: Tensor = weight.detach().to(dtype or weight.dtype).dequantize()
        return dense.contiguous()

    weights = [(slot, weight) for slot, weight in adapted_weights(layer) if not weight.is_meta]
    results: list[Tensor] = [weight for _, weight in weights]
    try:
        for slot, weight in weights:
            _put(slot, nn.Parameter(values(weight), requires_grad=False))
        yield
        results = [
            weight
            if torch.equal(slot.tensor, values(weight))
            else _quantized_like(weight, slot.tensor.detach())
            for slot, weight in weights
        ]
    finally:
        for (slot, _), result in zip(weights, results, strict=True):
            _put(slot, result)


@contextlib.contextmanager
def _fixed_seed(device: torch.device) -> Iterator[None]:
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(0)
        yield


def update_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
    from peft import LoraConfig

    update, weights = type(layer).update_layer, adapted_weights(layer)
    config = next((each for each in (*args, *kwargs.values()) if type(each) is LoraConfig), None)
    if config is None or not weights:
        with _writable_base(layer, None):
            return update(layer, *args, **kwargs)
    init = config.init_lora_weights
    if init in (True, False, "gaussian", "eva", "loftq") and config.kasa_config is None:
        return update(layer, *args, **kwargs)
    check_unscaled(f"init_lora_weights={init!r}", layer.get_base_layer())
    # Loading an adapter repeats this step, and the residual must round to the same codes. So it
    # depends neither on the model's dtype nor on the random numbers of PiSSA's fast SVD.
    is_random = str(init).startswith("pissa_niter")
    seeding = _fixed_seed(weights[0][1].device) if is_random else contextlib.nullcontext()
    with seeding, _writable_base(layer, torch.float32):
        update(layer, *args, **kwargs)
    move_adapter_to_base_layer(layer, args[0] if args else kwargs["adapter_name"])
    return None


def loftq_init(layer: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """PEFT's own would round the base to NF4, and we would then round it a third time."""
    if not adapted_weights(layer):
        type(layer).loftq_init(layer, adapter_name, *args, **kwargs)
        return
    warnings.warn(
        "LoftQ fits an adapter to the rounding error of the original weights, which a quantized "
        "model no longer has. The base model is kept, and the adapter starts at zero.",
        stacklevel=1,
    )
    layer.reset_lora_parameters(adapter_name, True)
