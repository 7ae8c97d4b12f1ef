"""Reads a transformers model as a list of the kernels' decoder ops, or says why it cannot."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS

from fewbits.kernels._decoder import (
    Attention,
    Embed,
    Experts,
    FeedForward,
    Logits,
    Norm,
    Op,
    Weight,
)

from ...._internals import COMPILED_CALL
from ...._tensor.quantized import QuantizedTensor
from ..._internals import ATTENTION
from ..conditions import Router, is_unmodified

# Each family's Python module, and the start of its classes' names.
_FAMILIES = {
    f"transformers.models.{name}.modeling_{name}": prefix
    for name, prefix in {
        "llama": "Llama",
        "mistral": "Mistral",
        "qwen2": "Qwen2",
        "qwen3": "Qwen3",
        "qwen3_moe": "Qwen3Moe",
    }.items()
}
_SILU = ACT2CLS["silu"], nn.SiLU


class UnsupportedError(Exception):
    """The call takes the ordinary path. The message says why."""


def is_causal_lm(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ == f"{_FAMILIES.get(kind.__module__)}ForCausalLM"


def describe(model: Any) -> list[Op]:
    if not is_causal_lm(model):
        raise UnsupportedError(f"the model is a {type(model).__name__}")
    try:
        return list(_Reader(model).ops())
    except (AttributeError, IndexError) as error:
        raise UnsupportedError(f"the model lacks a part ({error})") from None


class _Reader:
    def __init__(self, model: Any) -> None:
        self._model, self._config = model, model.config
        self._source = sys.modules[type(model).__module__]
        self._prefix = _FAMILIES[self._source.__name__]
        self._names = {module: name or "the model" for name, module in model.named_modules()}

    def ops(self) -> Iterator[Op]:
        model = self._stock(self._model, "ForCausalLM")
        decoder = self._stock(model.model, "Model")
        self._check_config()
        self._stock(decoder.rotary_emb, "RotaryEmbedding")
        table = self._stock(decoder.embed_tokens, nn.Embedding)
        if table.max_norm is not None:
            raise UnsupportedError("the embedding has a max_norm")
        self._dtype, self._device = table.weight.dtype, table.weight.device
        yield Embed(Weight(self._weight(table, "weight").matrix))
        for index, layer in enumerate(list(decoder.layers)[: self._config.num_hidden_layers]):
            self._stock(layer, "DecoderLayer")
            yield self._attention(layer, index)
            is_sparse = type(layer.mlp).__name__.endswith("SparseMoeBlock")
            yield self._experts(layer) if is_sparse else self._feed_forward(layer)
        yield Logits(self._norm(decoder.norm), self._linear(model.lm_head))

    def _check_config(self) -> None:
        config = self._config
        if (attention := vars(config).get(ATTENTION)) != "sdpa":
            raise UnsupportedError(f"the attention is {attention!r}, not 'sdpa'")
        for name in "output_attentions", "output_hidden_states", "output_router_logits":
            if getattr(config, name, False):
                raise UnsupportedError(f"the config sets {name}")

    def _stock(self, module: Any, *kinds: str | type) -> Any:
        """The module, if it is of one of these classes and nothing has been added to it."""
        name = self._names.get(module, "a module")
        classes = [
            getattr(self._source, self._prefix + kind) if isinstance(kind, str) else kind
            for kind in kinds
        ]
        if type(module) not in classes:
            raise UnsupportedError(
                f"{name} is a {type(module).__module__}.{type(module).__name__}, "
                f"not a {classes[0].__name__}"
            )
        if not is_unmodified(module):
            raise UnsupportedError(f"{name} has hooks or a forward of its own")
        if module.training:
            raise UnsupportedError(f"{name} is in training mode")
        if not isinstance(getattr(module, COMPILED_CALL), Router | None):
            raise UnsupportedError(f"{name} is compiled")
        if vars(module).get("config", self._config) is not self._config:
            raise UnsupportedError(f"{name} has a config of its own")
        return module

    def _plain(self, module: Any, name: str) -> Tensor:
        tensor: Tensor = getattr(module, name)
        if type(tensor) not in (nn.Parameter, Tensor) or tensor.layout is not torch.strided:
            raise UnsupportedError(f"{self._names[module]}.{name} is a {type(tensor).__name__}")
        if tensor.device != self._device or tensor.dtype != self._dtype:
            raise UnsupportedError(
                f"{self._names[module]}.{name} is {tensor.dtype} on {tensor.device}, not "
                f"{self._dtype} on {self._device}"
            )
        return tensor

    def _weight(self, module: Any, name: str) -> Weight:
        tensor = getattr(module, name)
        if type(tensor) is not QuantizedTensor:
            return Weight(self._plain(module, name))
        if tensor._transposed:
            raise UnsupportedError(f"{self._names[module]}.{name} is packed along its columns")
        return Weight(tensor.packed, None, tensor.activations, tensor.input_scale)

    def _linear(self, module: Any) -> Weight:
        weight = self._weight(self._stock(module, nn.Linear), "weight")
        return weight if module.bias is None else weight._replace(bias=self._plain(module, "bias"))

    def _norm(self, module: Any) -> Norm:
        self._stock(module, "RMSNorm")
        return Norm(self._plain(module, "weight"), float(module.variance_epsilon))

    def _window(self, index: int) -> int | None:
        config = self._config
        if self._prefix in ("Qwen2", "Qwen3"):
            slides = config.layer_types[index] == "sliding_attention"
        else:
            slides = self._prefix != "Llama"
        return config.sliding_window if slides else None

    def _attention(self, layer: Any, index: int) -> Attention:
        own = self._stock(layer.self_attn, "Attention")
        if not (own.is_causal and getattr(self._config, "is_causal", True)):
            raise UnsupportedError(f"{self._names[own]} is not causal")
        if own.layer_idx != index:
            raise UnsupportedError(f"{self._names[own]} uses the cache of layer {own.layer_idx}")
        has_norms = self._prefix.startswith("Qwen3")
        return Attention(
            self._norm(layer.input_layernorm),
            query=self._linear(own.q_proj),
            key=self._linear(own.k_proj),
            value=self._linear(own.v_proj),
            output=self._linear(own.o_proj),
            head_dim=own.head_dim,
            scale=float(own.scaling),
            window=self._window(index),
            query_norm=self._norm(own.q_norm) if has_norms else None,
            key_norm=self._norm(own.k_norm) if has_norms else None,
        )

    def _feed_forward(self, layer: Any) -> FeedForward:
        mlp = self._stock(layer.mlp, "MLP")
        self._stock(mlp.act_fn, *_SILU)
        weights = map(self._linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        return FeedForward(self._norm(layer.post_attention_layernorm), *weights)

    def _experts(self, layer: Any) -> Experts:
        block = self._stock(layer.mlp, "SparseMoeBlock")
        router, experts = (
            self._stock(block.gate, "TopKRouter"),
            self._stock(block.experts, "Experts"),
        )
        self._stock(experts.act_fn, *_SILU)
        return Experts(
            self._norm(layer.post_attention_layernorm),
            router=self._weight(router, "weight"),
            gate_up=self._weight(experts, "gate_up_proj"),
            down=self._weight(experts, "down_proj"),
            top_k=router.top_k,
            normalize=bool(router.norm_topk_prob),
        )
