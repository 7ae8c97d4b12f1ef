"""Fake quantization: a module keeps its trainable weight, and computes with the rounded one.

While the module or its parent runs, the rounded weight is an ordinary attribute of the module, and
so hides the parameter of that name. Optimizers, checkpoints, DDP and FSDP2 see only the parameter.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fewbits.kernels import E8M0, PackedMatrix, Scheme

from .._internals import own_parameters
from .._slots import Slot, slots_of, tied_groups
from .._tensor.quantize import as_matrix, pack_finite
from .._tensor.quantized import QuantizedTensor, wrap
from .._tensor.rows import multipliers, scales_by_row
from .._tensor.training import straight_through
from .choices import Choice, Plan

_STATE = "_fewbits_fake_quantization"
_KEPT = "scales", "global_scale", "input_scale"
_CONTAINERS = nn.ModuleList | nn.ModuleDict


class Fake(NamedTuple):
    name: str
    # None for a weight that stays unquantized.
    choice: Choice | None
    # Whether the module's buffers hold its scales. Otherwise each use chooses them again.
    keeps_scales: bool = False


@dataclass
class _State:
    weights: dict[str, Fake] = field(default_factory=dict)
    hooks: list[Any] = field(default_factory=list)
    # Whether the rounded weights that are in place are the parent's to remove.
    is_lent: bool = False
    is_unpacked: bool = False


def _state(module: nn.Module) -> _State | None:
    return vars(module).get(_STATE)


def fake_of(slot: Slot) -> Fake | None:
    state = _state(slot.module)
    return state.weights.get(slot.attribute) if state else None


def is_fake_quantized(module: nn.Module) -> bool:
    return bool((state := _state(module)) and any(_parameters(module, state)))


def _kept(module: nn.Module, attribute: str, part: str) -> Any:
    """A copy, since DDP writes to buffers between a forward pass and its backward pass."""
    stored = getattr(module, f"{attribute}_{part}")
    if stored is None:
        return None
    return stored.clone().view(torch.float32 if stored.dtype == torch.int32 else stored.dtype)


def _with_scales(matrix: Tensor, packed: PackedMatrix, subject: str) -> PackedMatrix:
    """The codes nearest to the matrix under these scales, in place of the packed ones."""
    scheme, (rows, cols), divisor = packed.scheme, matrix.shape, packed.global_scale
    if divisor is not None:
        divisor = divisor.reshape(-1, 1).repeat_interleave(rows // divisor.numel(), 0)
    steps = multipliers(scales_by_row(packed), scheme, divisor)
    steps = steps.masked_fill(steps == 0, torch.inf)[..., None]
    steps = steps.expand(-1, -1, scheme.block[1] or cols).flatten(1)[:, :cols]
    top = scheme.element.max
    # An amax of the format's largest value makes the one scale exactly 1.
    unscaled = Scheme(scheme.element, (None, None), E8M0)
    elements = (matrix / steps).clamp_(-top, top)
    codes = pack_finite(elements, unscaled, "absmax", subject, min_amax=top).codes
    return packed._replace(codes=codes)


def rounded(module: nn.Module, attribute: str, weight: Tensor) -> QuantizedTensor:
    """What the module computes with, while its parameter has these values."""
    name, choice, keeps_scales = vars(module)[_STATE].weights[attribute]
    if not keeps_scales:
        result: QuantizedTensor = choice.quantize("fake_quantize_model", name, weight)
        return result
    scales, global_scale, input_scale = (_kept(module, attribute, part) for part in _KEPT)
    matrix = as_matrix(weight, choice.transposed)
    packed = PackedMatrix(choice.scheme, matrix.shape[1], matrix, scales, global_scale)
    packed = _with_scales(matrix, packed, f"fake_quantize_model: {name!r}")
    rounding = {"activations": choice.activations, "input_scale": input_scale}
    return wrap(packed, weight.shape, weight.dtype, choice.transposed, **rounding)


def _dequantized(module: nn.Module, attribute: str, weight: Tensor) -> Tensor:
    result = rounded(module, attribute, weight)
    return result if result.activations else result.dequantize()


@contextmanager
def unpacked(model: nn.Module) -> Iterator[None]:
    """Meanwhile torch multiplies the dequantized weights, unless they round their inputs.

    Under autocast that rounds them once more, and lets torch use matrix units such as AMX.
    """
    states = list(filter(None, map(_state, model.modules())))
    try:
        for state in states:
            state.is_unpacked = True
        yield
    finally:
        for state in states:
            state.is_unpacked = False


def _parameters(module: nn.Module, state: _State) -> Iterator[tuple[str, Fake, Any]]:
    for attribute, fake in state.weights.items():
        if fake.choice is not None:
            yield attribute, fake, own_parameters(module).get(attribute)


def _is_whole(weight: Tensor | None) -> bool:
    return not (weight is None or weight.is_meta or hasattr(weight, "device_mesh"))


def _place(module: nn.Module, state: _State) -> None:
    for attribute, fake, weight in _parameters(module, state):
        if not _is_whole(weight):
            raise RuntimeError(
                f"fake_quantize_model: {fake.name!r} is sharded, offloaded or replaced while its "
                "layer runs. It must be whole then, as it is under DDP and FSDP2."
            )
        rounding = functools.partial(
            _dequantized if state.is_unpacked else rounded, module, attribute
        )
        vars(module)[attribute] = straight_through(weight, rounding)


def _withdraw(module: nn.Module, state: _State) -> None:
    state.is_lent = False
    for attribute in state.weights:
        vars(module).pop(attribute, None)


def _children(module: nn.Module) -> Iterator[tuple[nn.Module, _State]]:
    """A parent may read their weights without calling them, as nn.MultiheadAttention does."""
    for child in module.children():
        if isinstance(child, _CONTAINERS):
            yield from _children(child)
        elif (state := _state(child)) and not hasattr(child, "unshard"):  # FSDP2's own unit
            yield child, state


def _before(module: nn.Module, _: object) -> None:
    if (own := _state(module)) and not own.is_lent:
        _place(module, own)
    for child, state in _children(module):
        if state.weights and all(_is_whole(weight) for *_, weight in _parameters(child, state)):
            _place(child, state)
            state.is_lent = True


def _after(module: nn.Module, *_: object) -> None:
    if (own := _state(module)) and not own.is_lent:
        _withdraw(module, own)
    for child, state in _children(module):
        _withdraw(child, state)


def _hook(module: nn.Module) -> None:
    if not (state := vars(module).setdefault(_STATE, _State())).hooks:
        state.hooks.append(module.register_forward_pre_hook(_before))
        state.hooks.append(module.register_forward_hook(_after, always_call=True))


def leave_unquantized(slot: Slot) -> None:
    vars(slot.module).setdefault(_STATE, _State()).weights[slot.attribute] = Fake(slot.name, None)


def start(model: nn.Module, slot: Slot, choice: Choice, like: QuantizedTensor | None) -> None:
    """With ``like``, the weight keeps that tensor's scales."""
    _hook(slot.module)
    vars(slot.module)[_STATE].weights[slot.attribute] = Fake(slot.name, choice, like is not None)
    if like is not None:
        for name, part in zip(_KEPT, (*like.packed[3:], like.input_scale), strict=True):
            # As integers, which no cast of the model changes.
            bits = part if part is None or part.dtype == torch.uint8 else part.view(torch.int32)
            slot.module.register_buffer(f"{slot.attribute}_{name}", bits, persistent=False)
    path = slot.name.split(".")[:-1]
    ancestors = (model.get_submodule(".".join(path[:n])) for n in reversed(range(len(path))))
    if (parent := next((m for m in ancestors if not isinstance(m, _CONTAINERS)), None)) is not None:
        _hook(parent)


def fakes_of(model: nn.Module, operation: str) -> dict[Slot, Fake]:
    """It also removes any rounded weights that an interrupted run has left in place."""
    slots = slots_of(model, operation)
    for module in model.modules():
        if state := _state(module):
            _withdraw(module, state)
    return {slot: fake for slot in slots if (fake := fake_of(slot))}


def as_trained(plan: Plan, fakes: dict[Slot, Fake]) -> Plan:
    """Leaves alone what training left alone, and raises unless the plan agrees on the rest."""
    choices, skipped = plan.by_name(), dict(plan.skipped)
    for (slot, *_), fake in ((group, fakes[group[0]]) for group in tied_groups(fakes)):
        asked, trained = choices.get(slot.name), fake.choice
        if trained is None:
            skipped[slot.name] = "skipped by fake_quantize_model"
            continue
        if not _is_whole(slot.tensor):
            raise ValueError(
                f"quantize_model: {slot.name!r} is fake-quantized and is sharded or has no values. "
                "Load the full state dict into a model that is not sharded, and quantize that."
            )
        if asked is None or asked.scheme != trained.scheme:
            problem = f"in {trained.scheme}, not {asked.scheme if asked else 'unquantized'}"
        elif asked.activations not in (None, trained.activations):
            problem = f"with activations={trained.activations!r}"
        elif not fake.keeps_scales and (asked.scales != trained.scales or asked.shares_with):
            problem = "with scales='search' and share_scales=False"
        else:
            continue
        raise ValueError(
            f"quantize_model: {slot.name!r} was fake-quantized {problem}. Pass the same settings, "
            "or the result would not be the model that was trained."
        )
    return plan._replace(
        chosen=[c for c in plan.chosen if c[0][0].name not in skipped], skipped=skipped
    )


def stop(model: nn.Module) -> None:
    for module in model.modules():
        if state := vars(module).pop(_STATE, None):
            _withdraw(module, state)
            for hook in state.hooks:
                hook.remove()
            for attribute, fake in state.weights.items():
                for part in _KEPT * fake.keeps_scales:
                    delattr(module, f"{attribute}_{part}")
