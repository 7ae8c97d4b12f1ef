"""Plans how each weight of a model is quantized. The model need not have values yet."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from fewbits.kernels import Activations, Scheme

from .._slots import Slot, slots_of, tied_groups, warn_of_fsdp
from .._tensor.quantize import ScaleRule, as_scheme, quantize_weight
from .._tensor.quantized import QuantizedTensor
from .fused import describe_split, fused_groups, shared_amax, split_groups
from .selection import Selection, stores_inputs_first, warn_of_other_claims

SchemeOrMapping = str | Scheme | Mapping[str, str | Scheme | None]


class Choice(NamedTuple):
    """How one weight is quantized."""

    scheme: Scheme
    scales: ScaleRule
    transposed: bool
    activations: Activations | None = None
    # The weights, this one included, whose largest magnitude sets its global scale.
    shares_with: tuple[str, ...] = ()
    # That magnitude, once their values are known.
    amax: float = 0.0

    @property
    def has_fused_scale(self) -> bool:
        """Whether it has a scale of which vLLM keeps only one for the weights that it joins."""
        is_whole = self.scheme.block == (None, None)
        return self.scheme.has_global_scale or (is_whole and self.activations is not None)

    def given(self, sharers: Iterable[Tensor]) -> Choice:
        return self._replace(amax=shared_amax(sharers)) if self.shares_with else self

    def quantize(self, operation: str, name: str, weight: Tensor) -> QuantizedTensor:
        skip = f"--skip {name}" if operation == "convert" else f"skip=[{name!r}]"
        advice = f" Repair the checkpoint or pass {skip}."
        how, subject = (self.scheme, self.scales, self.transposed), f"{operation}: {name!r}"
        return quantize_weight(weight, *how, subject, advice, self.amax, self.activations)


class Plan(NamedTuple):
    # The slots that share each weight to be quantized.
    chosen: list[tuple[list[Slot], Choice]]
    # For each other matrix, why it stays unquantized.
    skipped: dict[str, str]
    # For those of them that belong to a router, a tower, an embedding or lm_head, that role.
    roles: dict[str, str]

    def by_name(self) -> dict[str, Choice]:
        """A tied weight appears under each of its names."""
        return {slot.name: choice for group, choice in self.chosen for slot in group}


def with_shared_scales(model: nn.Module, plan: Plan, warn: bool = True) -> Plan:
    """The plan with one global scale for each group that engines join."""
    groups, choices = fused_groups(model), plan.by_name()
    schemes = {name: choice.scheme for name, choice in choices.items()}
    if warn and (split := split_groups(groups, schemes)):
        cure = "Make the patterns give them one scheme, or skip them all."
        warnings.warn(f"{describe_split(split)} {cure}", stacklevel=3)
    for names in groups:
        scaled = tuple(n for n in names if n in choices and choices[n].has_fused_scale)
        for name in scaled if len(scaled) > 1 else ():
            choice = choices[name]  # a search would move a tensor's only scale off the shared one
            rule = choice.scales if choice.scheme.has_global_scale else "absmax"
            choices[name] = choice._replace(shares_with=scaled, scales=rule)
    return plan._replace(chosen=[(group, choices[group[0].name]) for group, _ in plan.chosen])


def choose_weights(
    model: nn.Module,
    scheme: SchemeOrMapping,
    skip: str | Iterable[str],
    scales: ScaleRule,
    activations: Activations | None = None,
) -> Plan:
    mapping, single = (scheme, None) if isinstance(scheme, Mapping) else (None, as_scheme(scheme))
    if not (mapping or single):
        raise ValueError("quantize_model: the mapping from patterns to schemes is empty.")
    slots = [slot for slot in slots_of(model, "quantize_model") if slot.is_parameter]
    selection = Selection(model, slots, skip, mapping)
    chosen, skipped = [], {}
    for group in tied_groups(slots):
        name, tensor = group[0].name, group[0].tensor
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"quantize_model: {name!r} is lazy. Run the model once first.")
        reason = selection.reason_to_leave(group)
        if reason is None and (its_scheme := single or selection.mapped_scheme(group)):
            chosen.append(
                (group, Choice(its_scheme, scales, stores_inputs_first(group[0]), activations))
            )
        elif reason and tensor.ndim >= 2:
            skipped[name] = reason
            skipped |= {slot.name: f"tied to {name}: {reason}" for slot in group[1:]}
    warn_of_fsdp(slots, "quantize_model")
    warn_of_other_claims([slot for group, _ in chosen for slot in group])
    with_role = (slot for slot in slots if slot.name in skipped and slot.module in selection.roles)
    return Plan(chosen, skipped, {slot.name: selection.roles[slot.module] for slot in with_role})
