"""Finds the parts of a model that are quantized only when a pattern names them.

They go by the names that transformers and most other model code give them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torch import nn

from .._internals import own_children, own_parameters

# Users see these strings in Report.skipped.
TOWER, PROJECTOR = "vision or audio tower", "multimodal projector"
ROUTER, OUTPUT_LAYER, EMBEDDING = "router or gate", "output head", "embedding"
# Of the weights that a pattern matches, it selects only those of the lowest rank. So "*" selects
# ordinary layers, which have no role, and "lm_head" selects the output layer.
RANKS = {None: 0, TOWER: 1, PROJECTOR: 1, ROUTER: 2, OUTPUT_LAYER: 3, EMBEDDING: 3}

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_OUTPUTS_AT_ANY_DEPTH = ("lm_head", "embed_out")
_OUTPUTS_AT_THE_TOP = ("head", "classifier", "score", "qa_outputs")
_LANGUAGE_MODELS = {"language_model", "text_model", "text_decoder", "llm"}
_TOKEN_EMBEDDINGS = {"embed_tokens", "word_embeddings", "tok_embeddings", "wte", "embed_in"}
_TOWER = re.compile(r"(^|_)(vision|visual|image|video|audio|speech)(_|$)")
_PROJECTOR = re.compile(r"projector|connector|aligner|merger|resampler|qformer|(vis\w+)_proj")
_ROUTER = re.compile(r"(^|_)router(_|$)")
_GATE = re.compile(r"(^|_)(gate|gating|wg)$")
# A gate with a weight or two for each attention head, as in xLSTM, is far narrower than its input.
_NARROW = 32


def _output_layers(model: nn.Module) -> Iterator[object]:
    at_the_top: tuple[str, ...] = _OUTPUTS_AT_THE_TOP
    if any(isinstance(module, _EMBEDDINGS) for module in model.modules()):
        at_the_top += ("output",)
    for name, module in model.named_modules(remove_duplicate=False):
        if name in at_the_top or name.rpartition(".")[2] in _OUTPUTS_AT_ANY_DEPTH:
            yield module
        if hasattr(type(module), "get_output_embeddings"):
            yield module.get_output_embeddings()
            yield from (own_children(module).get(child) for child in _OUTPUTS_AT_THE_TOP)


def _has_experts(module: nn.Module) -> bool:
    return any("experts" in name for name in (*own_children(module), *own_parameters(module)))


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    for parent in model.modules():
        has_experts = _has_experts(parent)
        for name, child in parent.named_children():
            is_narrow = isinstance(child, nn.Linear) and (
                _NARROW * child.out_features <= child.in_features
            )
            is_named = _ROUTER.search(name) or type(child).__name__.endswith("Router")
            is_gate = (has_experts and _GATE.search(name)) or (is_narrow and "gate" in name)
            if (is_named or is_gate) and not any(map(_has_experts, child.modules())):
                yield child


def _modality_role(name: str) -> str | None:
    return PROJECTOR if _PROJECTOR.search(name) else TOWER if _TOWER.search(name) else None


def _has_text(module: nn.Module) -> bool:
    return any(
        name in _LANGUAGE_MODELS | _TOKEN_EMBEDDINGS
        or (not _modality_role(name) and _has_text(child))
        for name, child in module.named_children()
    )


def _other_modalities(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The towers and projectors of a multimodal model, outside its language model's layers."""
    roles = {name: _modality_role(name) for name, _ in module.named_children()}
    is_host = any(roles.values()) and not _LANGUAGE_MODELS.isdisjoint(roles)
    for name, child in module.named_children():
        if role := roles[name]:
            yield child, role
        elif is_host and name not in _LANGUAGE_MODELS:
            yield child, TOWER if name.endswith("encoder") else PROJECTOR
        elif not isinstance(child, nn.ModuleList) or _has_text(child):
            yield from _other_modalities(child)


def roles_of(model: nn.Module) -> dict[nn.Module, str]:
    """Each such module, and every module inside it. A later role here replaces an earlier one."""
    found: list[tuple[object, str]] = list(_other_modalities(model)) if _has_text(model) else []
    found += [(router, ROUTER) for router in _routers(model)]
    found += [(layer, OUTPUT_LAYER) for layer in _output_layers(model)]
    found += [(module, EMBEDDING) for module in model.modules() if isinstance(module, _EMBEDDINGS)]
    return {
        inner: role
        for module, role in found
        if isinstance(module, nn.Module)
        for inner in module.modules()
    }
