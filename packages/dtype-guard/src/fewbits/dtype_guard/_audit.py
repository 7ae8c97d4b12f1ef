"""audit: which tensors have lost precision, and which a cast would damage."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ._damage import NARROW_DTYPES, Damage, range_damage, rotary_damage
from ._internals import fsdp_dtypes
from ._invariant import castable
from ._mixing import predicted_errors
from ._module_guard import guard_of, guarded_slots
from ._slots import Slot, check_module, modules_of, slots_behind, slots_of


@dataclass(frozen=True)
class Finding:
    """One problem of one tensor. ``dtype`` is the one that did or would do the harm, if any."""

    name: str
    problem: str
    dtype: torch.dtype | None
    detail: str


class _Findings(list[Finding]):
    def __repr__(self) -> str:
        if not self:
            return "No findings."
        rows = [("tensor", "problem", "dtype", "detail")]
        for each in self:
            dtype = str(each.dtype or "").removeprefix("torch.")
            rows.append((each.name, each.problem, dtype, each.detail))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def audit(module: nn.Module) -> list[Finding]:
    """Finds guarded tensors that changed dtype, and others that bf16 or fp16 would damage.

    It also predicts the dtype errors that guarded modules would cause in the model as it is now.
    The list prints as a table. A tied tensor's values are judged once, under its first name, and a
    sharded one's by this rank's shard. Values that cannot be read are reported as unchecked.
    """
    check_module(module, "audit")
    guarded = guarded_slots(module)
    guarded_names = {id(slot.tensor): slot.name for slot in guarded}
    findings = _Findings(_broken_guards(module))
    seen: set[int] = set()
    gathered_dtypes = fsdp_dtypes(module)
    for slot in dict.fromkeys(slots_of(module)):
        tensor = slot.tensor
        if tensor is None:
            continue
        is_guarded = id(tensor) in guarded_names or _is_scale_state(slot)
        if slot in guarded:
            gathered = gathered_dtypes.get((slot.owner_id, slot.attribute))
            findings += _dtype_findings(slot, tensor, guarded[slot] or tensor.dtype, gathered)
        elif is_guarded and slot.is_parameter:
            detail = f"tied to {guarded_names[id(tensor)]} but not guarded; call guard(model)"
            findings.append(Finding(slot.name, "exposed", None, detail))
        if id(tensor) in seen or not (tensor.is_floating_point() or tensor.is_complex()):
            continue
        seen.add(id(tensor))
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            if not is_guarded:
                findings.append(Finding(slot.name, "unchecked", None, "it has no values yet"))
        else:
            findings += [
                Finding(slot.name, *each) for each in _value_findings(slot, tensor, is_guarded)
            ]
    for name, dtype, detail in predicted_errors(module, guarded, gathered_dtypes):
        findings.append(Finding(name, "mixed", dtype, detail))
    return findings


def _is_scale_state(slot: Slot) -> bool:
    """scaling-meta's layers keep these buffers out of casts themselves."""
    names = getattr(type(slot.owner), "__fewbits__", {}).get("uncast_buffers")
    return names is not None and slot.attribute in names(slot.owner)


def _broken_guards(root: nn.Module) -> Iterator[Finding]:
    for prefix, module in modules_of(root):
        if found := guard_of(module):
            # A dotted name also stops matching when its module is merely wrapped, as LoRA does.
            for attribute in (name for name in found.dtypes if "." not in name):
                if not slots_behind(module, attribute):
                    detail = "it was guarded, and is no longer a parameter or buffer"
                    yield Finding(prefix + attribute, "missing", None, detail)
                elif found.module() is not module:
                    detail = "its module is a shallow copy; call guard(model)"
                    yield Finding(prefix + attribute, "exposed", None, detail)


def _dtype_findings(
    slot: Slot, tensor: Tensor, expected: torch.dtype, gathered: torch.dtype | None
) -> Iterator[Finding]:
    if tensor.is_floating_point() and gathered not in (None, expected):
        detail = "FSDP2 casts it for the forward pass; shard its module with its own policy"
        yield Finding(slot.name, "exposed", gathered, detail)
    elif tensor.dtype != expected:
        yield Finding(slot.name, "changed", tensor.dtype, f"it was guarded as {expected}")


def _local_values(tensor: Tensor) -> Tensor:
    values: Any = castable(tensor.detach())
    if hasattr(values, "to_local"):  # a DTensor; gathering it would need every rank
        values = values.to_local()
    if values.layout == torch.sparse_coo:
        values = values.coalesce()
    dense: Tensor = values if values.layout == torch.strided else values.values()
    return dense


def _value_findings(slot: Slot, tensor: Tensor, is_guarded: bool) -> Iterator[Damage]:
    values = _local_values(tensor)
    if values.is_complex():
        if not is_guarded and values.imag.any():
            for dtype in NARROW_DTYPES:
                yield "complex", dtype, "Module.to drops the imaginary part"
        return
    if "float4" in str(values.dtype):  # torch cannot convert it, so neither can a cast
        return
    yield from rotary_damage(slot.attribute, values, is_guarded=is_guarded)
    if not is_guarded:
        yield from range_damage(values, is_parameter=slot.is_parameter)
