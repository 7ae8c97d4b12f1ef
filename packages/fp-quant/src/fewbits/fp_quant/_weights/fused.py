"""Finds the weights that engines such as vLLM join into one matrix, which has one scheme and scale.

An engine joins sibling layers that read the same input. Without running the model, those are the
siblings of equal input width, less the few that are known to read something else.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from .._slots import Slot, slots_of
from .roles import OUTPUT_LAYER, ROUTER, roles_of
from .selection import is_linear_weight, stores_inputs_first

# Layers that follow their siblings: the last of an attention or an MLP, or the second of two.
_FOLLOWS = re.compile(
    r"(o|out|output|down|c|dt|x|\w+_b)_proj|(to_|linear_)?out(_lin)?|o|wo|w2|wq_b|proj|dense"
    r"|output|(linear_?)?(fc|linear)_?2|dense_4h_to_h"
)
_CROSS_ATTENTION = re.compile(r"cross_?att|encoder_attn|encdec|second_sub_layer", re.IGNORECASE)
_QUERY = re.compile(r"(to_)?(q|query)(_\w+)?")
# Gated DeltaNet joins these narrow layers with each other, and not with its wide ones.
_NARROW = "in_proj_a", "in_proj_b", "in_proj_ba"


def _key(slot: Slot) -> object:
    """Equal for weights that are joined."""
    parent, _, name = slot.name.removesuffix(".weight").rpartition(".")
    is_apart = _QUERY.fullmatch(name) and _CROSS_ATTENTION.search(parent)
    if is_apart or name.isdigit() or _FOLLOWS.fullmatch(name):
        return slot.name
    inputs = slot.tensor.shape[-2 if stores_inputs_first(slot) else -1]
    return parent, slot.tensor.ndim, inputs, name in _NARROW


def fused_groups(model: nn.Module) -> list[list[str]]:
    """The names in each group of two or more. The model need not have values."""
    roles = roles_of(model)
    groups: dict[object, list[str]] = {}
    for slot in slots_of(model, "quantize_model"):
        is_ordinary = slot.is_parameter and roles.get(slot.module) not in (ROUTER, OUTPUT_LAYER)
        if is_ordinary and is_linear_weight(slot):
            groups.setdefault(_key(slot), []).append(slot.name)
    return [names for names in groups.values() if len(names) > 1]


def split_groups(groups: list[list[str]], kinds: Mapping[str, object]) -> list[list[str]]:
    """The groups whose members differ in kind. Those that ``kinds`` lacks are unquantized."""
    return [names for names in groups if len({kinds.get(name) for name in names}) > 1]


def describe_split(groups: list[list[str]]) -> str:
    others = f" The same holds for {len(groups) - 1} more groups." if groups[1:] else ""
    return (
        f"vLLM joins {', '.join(map(repr, groups[0]))} into one matrix, and cannot load them "
        f"unless they are quantized alike.{others}"
    )


def shared_amax(weights: Iterable[Tensor]) -> float:
    """A weight without finite values is left out, and is reported by its own name later."""
    ends = (end for weight in weights if not weight.is_meta for end in weight.detach().aminmax())
    return max((abs(float(end)) for end in ends if end.isfinite()), default=0.0)
