"""fast_decoding: which layers and calls may take the short way through a layer."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from .._tensor import QuantizedTensor
from ._decoding_step import Step, Workspace

_FAMILIES = "llama", "mistral", "qwen2", "qwen3"
_MODULES = {f"transformers.models.{name}.modeling_{name}" for name in _FAMILIES}
_PARTS = {*_MODULES, "transformers.activations", "torch.nn.modules.activation"}
# What a model hands to its layers. Anything else could change the result.
_ARGUMENTS = {"attention_mask", "position_embeddings", "cache", "position_ids", "use_cache"}


def _is_untouched(module: nn.Module) -> bool:
    """Adapters, hooks and offloading would all be passed by."""
    is_stock = type(module) is nn.Linear or type(module).__module__ in _PARTS
    is_hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    is_sharded = getattr(module, "_is_fsdp_managed_module", False)  # its memory comes and goes
    return is_stock and not (is_hooked or is_sharded or module.training)


def _suits(layer: Any) -> bool:
    return (
        type(layer).__module__ in _MODULES
        and type(layer).__name__.endswith("DecoderLayer")
        and not (_global_forward_hooks or _global_forward_pre_hooks)
        and all(map(_is_untouched, layer.modules()))
        and layer.self_attn.config._attn_implementation == "sdpa"
        and all(
            p.is_cpu and p.dtype == layer.input_layernorm.weight.dtype for p in layer.parameters()
        )
        and all(type(p) in (nn.Parameter, QuantizedTensor) for p in layer.parameters())
    )


def _agrees(layer: Any, step: Step) -> bool:
    """Tries both ways, so that a release of transformers that changes the layer is left alone."""
    generator, attention = torch.Generator().manual_seed(0), layer.self_attn

    def random(*shape: int) -> Tensor:
        like = layer.input_layernorm.weight
        return torch.randn(shape, generator=generator, device="cpu").to(like.dtype)

    past = random(1, attention.k_proj.out_features // attention.head_dim, 3, attention.head_dim)
    cache = SimpleNamespace(update=lambda k, v, *_, **__: [torch.cat([past, t], 2) for t in (k, v)])
    angles = random(1, 1, attention.head_dim), random(1, 1, attention.head_dim)
    x = random(1, 1, attention.q_proj.in_features)
    expected = layer.forward(x, position_embeddings=angles, cache=cache)
    return isinstance(expected, Tensor) and torch.equal(step(x, None, angles, cache), expected)


def _forward(layer: Any, step: Step, lock: threading.Lock) -> Any:
    original, weight = layer.forward, layer.input_layernorm.weight
    form = (1, 1, len(weight)), weight.dtype

    def forward(x: Tensor, *others: Any, **named: Any) -> Any:
        if (
            (x.shape, x.dtype) != form
            or others
            or named.keys() != _ARGUMENTS
            or type(named["cache"]) is not transformers.DynamicCache
            or torch.is_grad_enabled()
            or torch.is_autocast_enabled("cpu")
            or not lock.acquire(blocking=False)  # another thread has the buffers
        ):
            return original(x, *others, **named)
        try:
            return step(x, named["attention_mask"], named["position_embeddings"], named["cache"])
        finally:
            lock.release()

    return forward


@contextlib.contextmanager
def fast_decoding(model: nn.Module) -> Iterator[int]:
    """Speeds up ``model.generate`` for one sequence on a CPU, without changing a bit of its logits.

    Yields the number of layers that it serves: those of Llama, Mistral, Qwen2 and Qwen3 without
    hooks or adapters. All others run as usual. Inside the block, do not cast or move the model, or
    change its modules, hooks or parameters, the back end or the number of threads.
    """
    layers: list[Any] = list(filter(_suits, model.modules()))
    spaces: dict[object, Workspace] = {}
    steps = {}
    with torch.inference_mode(False), torch.no_grad():
        for layer in layers:
            form = layer.self_attn.head_dim, *((p.shape, p.dtype) for p in layer.parameters())
            if form not in spaces:
                spaces[form] = Workspace(layer)
            if _agrees(layer, step := Step(layer, spaces[form])):
                steps[layer] = step
    lock = threading.Lock()
    for layer, step in steps.items():
        layer.forward = _forward(layer, step, lock)
    try:
        yield len(steps)
    finally:
        for layer in steps:
            del layer.forward
