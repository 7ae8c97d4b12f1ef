"""Says why vLLM would reject or misread a compressed-tensors folder, and what cures that.

The rules are those of vLLM 0.35. The nox session ``engines`` checks them against its loader.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from ..._io.folder.compressed_tensors_writer import Kind
from ..._weights.fused import describe_split, fused_groups, split_groups
from ..._weights.roles import OUTPUT_LAYER, PROJECTOR, ROUTER, TOWER, roles_of

# For each scheme, the activations that vLLM runs it with. The first is the one to recommend.
_DENSE: dict[str, tuple[str | None, ...]] = {
    "nvfp4": ("calibrated nvfp4", None),
    "mxfp4": ("mxfp4", "fp8", "fp8-block", None),
    "mxfp6": ("mxfp8", None),
    "mxfp8": ("mxfp8", None),
    "fp8": ("fp8", "calibrated fp8", None),
    "fp8-tensor": ("fp8", "calibrated fp8", None),
    "fp8-block": ("fp8-block", "fp8"),
}
_EXPERTS = _DENSE | {"mxfp6": (), "fp8": ("fp8",), "fp8-tensor": ("calibrated fp8",)}
# Layers that it builds unquantized in any model, besides routers.
_PLAIN = re.compile(r".+\.(pooler|predictions\.transform)\.dense")
# The rest go by model type or class. It builds these models' output layer unquantized, or more.
_PLAIN_HEAD = {"bloom", "deepseek_v4", "dory", "falcon_h1", "gpt_oss", "mamba2", "opt"}
_PLAIN_HEAD |= {"qwen3_next", "zamba2", "zaya"}
_UNQUANTIZED = {"canary"}
# It calls their layers by names that no checkpoint has, so a config cannot tell them apart.
_UNNAMED = {"bert", "roberta", "xlm-roberta", "whisper", "falcon_h1", "minicpm3", "Gemma3TextModel"}
# It reorders the rows of their attention's scales too, so there must be some for each row.
_REORDERED = {"bloom"}
_EXPERTS_OF = re.compile(r"(.*\bexperts)\.\d+\.")
Kinds = Mapping[str, Kind]


def _experts(model: Any) -> list[list[str]]:
    """The weights of each layer's experts, whether they are stacks or linear layers."""
    layers: dict[str, list[str]] = {}
    for name, weight in model.named_parameters():
        if weight.ndim == 3 and re.search("expert|moe", name) and min(weight.shape) > 1:
            layers.setdefault(name.removesuffix(".weight").rpartition(".")[0], []).append(name)
        elif weight.ndim == 2 and (found := _EXPERTS_OF.match(name)):
            layers.setdefault(found[1], []).append(name)
    return list(layers.values())


def _unpaired(kinds: Kinds, experts: set[str]) -> Iterator[str]:
    examples = {(kind, name in experts): name for name, kind in reversed(list(kinds.items()))}
    for (kind, is_expert), name in examples.items():
        accepted = (_EXPERTS if is_expert else _DENSE)[str(kind.scheme)]
        if kind.inputs in accepted:
            continue
        if not accepted or accepted[0] == "calibrated fp8":
            cure = "Use --scheme fp8 --activations fp8"
        else:
            cure = f"Use --activations {str(accepted[0]).split()[-1]}"
            cure += " --calibrate FILE" if "calibrated" in str(accepted[0]) else ""
            cure += ", or none" if None in accepted else ""
        what = f"{'experts' if is_expert else 'weights'} in {kind}"
        what += "" if kind.inputs else " without quantized activations"
        yield f"vLLM cannot run {what}, such as {name!r}. {cure}."


def _straddled_blocks(
    model: Any, kinds: Kinds, groups: list[list[str]], experts: set[str]
) -> Iterator[str]:
    """Where matrices are joined, each must end on the edge of a block."""
    joined = {name for names in groups for name in names[:-1]}
    for name, kind in kinds.items():
        height = kind.scheme.block[0] or 1
        if height > 1 and (name in joined or name in experts):
            rows, cols = model.get_parameter(name).shape[-2:]
            # Of an expert's two widths, the one that is not the model's is joined.
            hidden = model.config.get_text_config().hidden_size
            width = cols if name in experts and rows == hidden else rows
            if width % height:
                yield (
                    f"vLLM cannot load {name!r} in {kind.scheme}, because its width of {width} is "
                    f"no multiple of {height}. Use --scheme fp8 --activations fp8."
                )
                return


def _skipping(names: list[str]) -> str:
    patterns = dict.fromkeys(re.split(r"\.\d+\.", name)[-1] for name in names)
    return " ".join(f"--skip {pattern}" for pattern in patterns)


def _built_unquantized(model: Any, kinds: Kinds) -> Iterator[str]:
    by_module, family = roles_of(model), model.config.get_text_config().model_type
    layers = (name.removesuffix(".weight") for name in kinds if name.endswith(".weight"))
    roles = {name: by_module.get(model.get_submodule(name)) for name in layers}
    plain = (ROUTER, OUTPUT_LAYER) if family in _PLAIN_HEAD else (ROUTER,)
    if found := [name for name, role in roles.items() if role in plain or _PLAIN.fullmatch(name)]:
        yield f"vLLM can load {found[0]!r} only unquantized. Add {_skipping(found)}."
    if found := [name for name, role in roles.items() if role in (TOWER, PROJECTOR)]:
        yield (
            f"For some architectures, vLLM can load a {roles[found[0]]} only unquantized. If it "
            f"refuses {found[0]!r}, drop the --scheme pattern that names it."
        )


def _of_this_family(model: Any, kinds: Kinds) -> Iterator[str]:
    family = model.config.model_type
    layers = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    in_blocks = {kinds.get(f"{name}.weight") for name in layers if re.search(r"\.\d+\.", name)}
    if {family, type(model).__name__} & _UNNAMED and len(in_blocks) > 1:
        yield (
            f"vLLM needs all layers in the blocks of a {family} model quantized alike. Give one "
            "--scheme without a pattern, and --skip none of them."
        )
    if family in _UNQUANTIZED:
        yield f"vLLM can load a {family} model only unquantized. Use --format fewbits."
    schemes = {kind.scheme for name, kind in kinds.items() if "query_key_value" in name}
    if family in _REORDERED and any(s.has_global_scale or s.block[0] != 1 for s in schemes):
        yield f"vLLM loads a {family} model only with scales for each row. Use --scheme fp8."


def objections(model: Any, kinds: Kinds, scales: Mapping[str, object]) -> Iterator[str]:
    """``scales`` holds the whole-tensor scales of weights that are quantized already."""
    groups, experts = fused_groups(model), _experts(model)
    if split := split_groups(groups, kinds) or split_groups(experts, kinds):
        yield f"{describe_split(split)} Give them one --scheme, or --skip them all."
    alike = [names for names in groups if names not in split]
    if unshared := split_groups(alike, scales):
        yield (
            f"{', '.join(map(repr, unshared[0]))} have different global scales. transformers loads "
            "them correctly, but vLLM keeps one scale and loses accuracy. For vLLM, convert the "
            "unquantized model, or quantize it with share_scales=True."
        )
    in_experts = {name for names in experts for name in names}
    yield from _unpaired(kinds, in_experts)
    yield from _straddled_blocks(model, kinds, groups, in_experts)
    yield from _built_unquantized(model, kinds)
    yield from _of_this_family(model, kinds)
