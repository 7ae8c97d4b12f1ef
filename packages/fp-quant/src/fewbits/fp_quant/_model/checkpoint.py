"""save and load, which keep all of a model's tensors in one safetensors file."""

from __future__ import annotations

import os
from pathlib import Path

import torch
from torch import Tensor, nn

from .._deepspeed.parameter import QuantizedParameter
from .._frameworks.saving import any_quantized
from .._io import tensor_file
from .._slots import (
    Slot,
    install_plain,
    install_quantized,
    refuse_shards,
    slots_of,
    tied_groups,
    warn_of_fsdp,
)
from .._tensor.quantized import QuantizedTensor
from .frameworks import support_frameworks

_PROBLEMS_SHOWN = 8


def _model_slots(model: nn.Module, operation: str) -> list[Slot]:
    slots = slots_of(model, operation)
    refuse_shards(slots, operation)
    for name, module in model.named_modules():
        # Packed DeepSpeed weights are bytes whose meaning only their module knows.
        if type(module).get_extra_state is not nn.Module.get_extra_state or any(
            isinstance(parameter, QuantizedParameter)
            for parameter in module.parameters(recurse=False)
        ):
            raise ValueError(
                f"{operation}: {name or 'the model'!r} has state beside its tensors, which this "
                "format cannot hold. Use state_dict() and torch.save."
            )
    for slot in slots:
        if nn.parameter.is_lazy(slot.tensor):
            raise ValueError(f"{operation}: {slot.name!r} is lazy. Run the model once first.")
    return slots


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes all parameters and buffers to one safetensors file, with a version and a checksum.

    An existing file is replaced atomically: a failed save leaves it as it was. Tied tensors are
    stored once, and equal models give equal bytes.
    """
    slots = _model_slots(model, "save")
    tensors: dict[str, Tensor] = {}
    aliases: dict[str, str] = {}
    for first, *others in tied_groups(slots):
        tensor = tensors[first.name] = first.tensor
        aliases |= {slot.name: first.name for slot in others}
        if tensor.is_meta or tensor.layout != torch.strided:
            kind = "on the meta device" if tensor.is_meta else str(tensor.layout)
            raise ValueError(f"save: {first.name!r} is {kind}; only dense values can be saved.")
    non_persistent = [slot.name for slot in slots if not slot.is_persistent]
    tensor_file.write(Path(path), tensor_file.Contents(tensors, aliases, non_persistent))


def _mismatches(model: nn.Module, slots: list[Slot], contents: tensor_file.Contents) -> list[str]:
    stored = contents.tensors | {
        alias: contents.tensors[to] for alias, to in contents.aliases.items()
    }
    problems = []
    for group in tied_groups(slots):
        for slot in group:
            mine, theirs = slot.tensor, stored.get(slot.name)
            if theirs is None:
                problems.append(f"{slot.name!r} is missing from the file")
            elif mine.shape != theirs.shape:
                shapes = f"{tuple(theirs.shape)} in the file and {tuple(mine.shape)} in the model"
                problems.append(f"{slot.name!r} has shape {shapes}")
            elif mine.dtype != theirs.dtype and not (
                mine.is_floating_point() and theirs.is_floating_point()
            ):
                problems.append(f"{slot.name!r} is {theirs.dtype} in the file, not {mine.dtype}")
            elif theirs is not stored.get(group[0].name, theirs):
                problems.append(f"{slot.name!r} is tied to {group[0].name!r} only in the model")
    unused = stored.keys() - {slot.name for slot in slots} - set(contents.non_persistent)
    problems += [f"{name!r} is in the file but not in the model" for name in sorted(unused)]
    for prefix, module in model.named_modules():
        problems += [
            f"{f'{prefix}.{name}'.lstrip('.')!r} is on the meta device but is not a buffer"
            for name, value in vars(module).items()
            if isinstance(value, Tensor) and value.is_meta
        ]
    return problems


def _is_filled(slot: Slot, contents: tensor_file.Contents) -> bool:
    """Whether to load the slot. A non-persistent buffer is loaded only if its shape fits.

    It may be a cache that has grown since. But it cannot always be left, as to_empty() clears it.
    """
    stored = contents.tensors.get(contents.aliases.get(slot.name, slot.name))
    fits = stored is not None and stored.shape == slot.tensor.shape
    return slot.is_persistent or slot.tensor.is_meta or fits


def _is_replaced(mine: Tensor, value: Tensor) -> bool:
    """Whether the value takes the tensor's place, because it cannot be copied in."""
    if isinstance(mine, QuantizedTensor) or isinstance(value, QuantizedTensor):
        return True
    return mine.is_meta or mine.is_inference() or 0 in mine.stride()


@torch.inference_mode(False)
def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Fills a model of the saved architecture from a file that ``save`` wrote, and returns it.

    A truncated, altered, newer or mismatched file raises ValueError before the model changes. The
    model need not be quantized first. Its tensors keep their dtype and device, as with
    ``load_state_dict``; those on the meta device land on the CPU with the file's dtype and ties.
    """
    slots = _model_slots(model, "load")
    warn_of_fsdp(slots, "load")
    contents = tensor_file.read(Path(path))
    slots = [slot for slot in slots if _is_filled(slot, contents)]
    if problems := _mismatches(model, slots, contents):
        hidden = len(problems) - _PROBLEMS_SHOWN
        raise ValueError(
            f"load: {os.fspath(path)!r} does not match the model: "
            + "; ".join(problems[:_PROBLEMS_SHOWN])
            + (f"; and {hidden} more." if hidden > 0 else ".")
        )
    groups: dict[tuple[str, int | None], list[Slot]] = {}
    for slot in slots:
        identity = None if slot.tensor.is_meta else id(slot.tensor)
        groups.setdefault((contents.aliases.get(slot.name, slot.name), identity), []).append(slot)
    # Whatever can run out of memory happens before the first change.
    values = []
    for (name, _), group in groups.items():
        mine, value = group[0].tensor, contents.tensors[name]
        if not mine.is_meta and _is_replaced(mine, value):
            value = value.to(mine.device, mine.dtype, copy=name != group[0].name)
        values.append(value)
    for group, value in zip(groups.values(), values, strict=True):
        if isinstance(value, QuantizedTensor):
            install_quantized(group, value)
        elif _is_replaced(group[0].tensor, value):
            install_plain(group, value)
        else:
            group[0].tensor.detach().copy_(value)
    if any_quantized(values):
        support_frameworks(model)
    return model
