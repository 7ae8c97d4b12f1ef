"""``Init`` and ``init_lora``, which turn a whole model's linear layers into DeepSpeed's."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import uuid
from collections import Counter
from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.modules import module as hooks

from fewbits.kernels._shared.hooked_forward import change_class

from .._internals import modules_kept_in_fp32
from .config import LoRAConfig, QuantizationConfig, check_configs, has_own_targets, is_target
from .linear import LoRAOptimizedLinear, QuantizedLinear
from .parameter import compute_device

# On a layer that waits to be converted. Copies carry it too, and no hook sees them being made.
_MARK = "_fewbits_built_in"


def _require_a_target(operation: str, config: LoRAConfig, names: Collection[str]) -> None:
    if not any(is_target(config, name) for name in names):
        raise ValueError(
            f"{operation}: target_mods={config.target_mods} matches no linear layer. "
            f"Their names begin with {list(names)[:8]}."
        )


def _require_a_converted_layer(built: list[nn.Module]) -> None:
    parts = (part for module in built for part in module.modules())
    if not any(isinstance(part, QuantizedLinear | LoRAOptimizedLinear) for part in parts):
        raise ValueError(
            "Init: no nn.Linear with a weight of its own was built inside it, so nothing is "
            "adapted or quantized. For other layers, such as GPT-2's, use quantize_model and PEFT."
        )


def init_lora(model: nn.Module) -> None:
    """Freezes the model, and gives each LoRAOptimizedLinear fresh adapters.

    A layer is disabled instead if its config has ``target_mods`` of its own that do not name it.
    """
    for context in _open.contexts:
        context._convert(model)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, LoRAOptimizedLinear)}
    if not layers:
        raise ValueError(
            "init_lora: the model has no LoRAOptimizedLinear. Build it inside Init(lora_config)."
        )
    for config in {id(m.lora_config): m.lora_config for m in layers.values()}.values():
        if has_own_targets(config):
            _require_a_target("init_lora", config, layers)
    model.requires_grad_(False)
    for name, layer in layers.items():
        if has_own_targets(layer.lora_config) and not is_target(layer.lora_config, name):
            layer.disable()
        layer.init_lora()


class _OpenContexts(threading.local):
    def __init__(self) -> None:
        self.contexts: list[Init] = []


_open = _OpenContexts()


class Init:
    """Converts the ``nn.Linear`` layers that this thread builds inside it, when it ends.

    Until then they are plain, so constructors and loaders work as usual. With a ``lora_config``,
    the layers that ``target_mods`` names get adapters, and everything else is frozen. If it has its
    default and names none, or there is no ``lora_config``, all layers with untied weights change.
    As in DeepSpeed, float32 layers become bfloat16, but not in a model with ``from_pretrained``.
    """

    def __init__(
        self, lora_config: LoRAConfig | None = None, quant_config: QuantizationConfig | None = None
    ) -> None:
        check_configs("Init", lora_config, quant_config)
        self.lora_config, self.quant_config = lora_config, quant_config
        # Ordered, because the ranks must shard their layers in one order.
        self._built: WeakKeyDictionary[nn.Module, None] = WeakKeyDictionary()
        self._hooks = contextlib.ExitStack()

    def __enter__(self) -> Init:
        if _open.contexts:
            raise RuntimeError("Init: another Init is open in this thread. End it first.")
        _open.contexts.append(self)
        self._token = uuid.uuid4().int
        for register in (
            hooks.register_module_module_registration_hook,
            hooks.register_module_parameter_registration_hook,
        ):
            self._hooks.enter_context(register(self._note))
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._hooks.close()
        _open.contexts.remove(self)
        built = list(self._built)
        children = {child for module in built for child in module.children()}
        try:
            for root in built if error is None else ():
                if root not in children and self._convert(root) and self.lora_config is not None:
                    init_lora(root)
            if error is None and built and (self.lora_config or self.quant_config):
                _require_a_converted_layer(built)
        finally:
            self._built.clear()

    def _note(self, module: nn.Module, name: str, value: object) -> None:
        is_new = not hasattr(module, name) if type(module) is nn.Linear else True
        if is_new and self in _open.contexts:
            self._built[module] = None
            if type(module) is nn.Linear:
                vars(module)[_MARK] = self._token

    def _convert(self, model: nn.Module) -> bool:
        """Whether there was anything to convert."""
        # torch's fused layer reads its children's weights without calling them.
        closed = nn.TransformerEncoderLayer, LoRAOptimizedLinear
        left = {child for m in model.modules() if isinstance(m, closed) for child in m.children()}
        layers: dict[str, Any] = {
            name: m
            for name, m in model.named_modules()
            if vars(m).pop(_MARK, None) == self._token and type(m) is nn.Linear and m not in left
        }
        if self.lora_config is None and self.quant_config is None:
            return False
        holders = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
        untied = [layer for layer in layers.values() if holders[id(layer.weight)] == 1]
        # T5 casts the inputs of these to their weights' dtype, which would be that of bytes.
        kept = {part for m in model.modules() for part in modules_kept_in_fp32(m)}
        wide = {layer for name, layer in layers.items() if kept.intersection(name.split("."))}
        chosen = self._targets(layers) or [layer for layer in untied if layer not in wide]
        if not any(hasattr(m, "from_pretrained") for m in model.modules()):
            for layer in untied:
                if layer.weight.dtype == torch.float32:
                    layer.bfloat16()
        for layer in chosen:
            self._convert_layer(layer)
        return bool(chosen)

    def _targets(self, layers: dict[str, nn.Linear]) -> list[nn.Linear]:
        config = self.lora_config
        if config is None or not layers:
            return []
        if has_own_targets(config):
            _require_a_target("Init", config, layers)
        return [layer for name, layer in layers.items() if is_target(config, name)]

    def _convert_layer(self, layer: Any) -> None:
        lora, quantization = self.lora_config, self.quant_config
        if quantization is not None:
            quantization = dataclasses.replace(quantization, source_dtype=layer.weight.dtype)
        change_class(layer, QuantizedLinear if lora is None else LoRAOptimizedLinear)
        if lora is None:
            layer._freeze(quantization)
            return
        if layer.weight.is_cpu:  # One layer at a time, so only its packed shard stays there.
            layer.to(compute_device())
        layer._set_up(lora, quantization, nn.Linear)
