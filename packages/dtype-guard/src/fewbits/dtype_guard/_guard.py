"""guard: protection by name for the tensors of an existing model."""

from __future__ import annotations

import difflib
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import Tensor, nn

from ._module_guard import guard_of, guarded_slots, install_guard
from ._name_index import NameIndex
from ._parallel_parameter import ParallelParameter
from ._slots import Slot, check_module, modules_of, slots_of, unparametrized

M = TypeVar("M", bound=nn.Module)


def guard(module: M, *names: str) -> M:
    """Makes the named parameters and buffers keep their present dtype, and returns ``module``.

    A name is a dotted name or a glob for any run of whole parts of a tensor's full name. One that
    matches nothing is a ValueError, and then nothing is guarded. Invariant tensors, and whatever is
    tied to a guarded tensor, are guarded too. Guarded tensors still follow the device, and the
    forward pass is untouched.
    """
    check_module(module, "guard")
    slots = slots_of(module)
    index = NameIndex(slot.name for slot in slots)
    named = {slot for name in names for slot in _matching(module, slots, index, name)}
    for slot in named:
        if slot.tensor is not None and nn.parameter.is_lazy(slot.tensor):
            raise ValueError(f"guard: {slot.name!r} is lazy. Run the model once first.")

    due = guarded_slots(module)
    due |= {slot: None if slot.tensor is None else slot.tensor.dtype for slot in named}
    due_by_tensor = {id(slot.tensor): due[slot] for slot in due if slot.tensor is not None}
    for slot in slots:
        if slot in due or id(slot.tensor) in due_by_tensor:
            dtype = due[slot] if slot in due else due_by_tensor[id(slot.tensor)]
            install_guard(slot.owner).dtypes[slot.attribute] = dtype
            # The root's entry still holds when the owner is replaced, as by convert_sync_batchnorm.
            install_guard(module).dtypes[unparametrized(slot.name)] = dtype
        elif isinstance(slot.tensor, ParallelParameter):
            install_guard(slot.owner)
    for _, part in modules_of(module):
        # The root sees ties that are made later. The others may be shallow copies.
        if part is module or guard_of(part):
            install_guard(part)
    return module


def _matches(name: str, pattern: str) -> bool:
    return f".{pattern}." in f".{name}." or fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _matching(
    module: nn.Module, slots: list[Slot], index: NameIndex, pattern: object
) -> list[Slot]:
    if not isinstance(pattern, str):
        raise TypeError(
            f"guard: each name must be a str, not {type(pattern).__name__}. "
            "Write guard(module, 'a', 'b')."
        )
    likely = (slots[position] for position in index.candidates(f".{pattern}."))
    if matched := [slot for slot in likely if _matches(slot.name, pattern)]:
        return matched
    message = f"guard: {pattern!r} matches no parameter or buffer."
    for prefix, part in modules_of(module):
        for attribute, value in vars(part).items():
            if isinstance(value, Tensor) and _matches(prefix + attribute, pattern):
                raise ValueError(
                    f"{message} {prefix + attribute!r} is a plain attribute, which casts and "
                    "moves do not touch. Register it as a buffer if it should follow the device."
                )
    if near := _near_matches(pattern, [slot.name for slot in slots]):
        message += f" Near matches: {', '.join(near)}."
    elif slots:
        message += f" Its names look like {', '.join(slot.name for slot in slots[:3])}."
    raise ValueError(message)


def _near_matches(pattern: str, names: list[str]) -> list[str]:
    """Full names, found by the run of their parts that looks most like the pattern."""
    length = pattern.count(".") + 1
    name_by_run: dict[str, str] = {}
    for name in names:
        parts = name.split(".")
        for start in range(len(parts)):
            name_by_run.setdefault(".".join(parts[start : start + length]), name)
    runs = difflib.get_close_matches(pattern.strip("*."), name_by_run, n=5)
    return list(dict.fromkeys(name_by_run[run] for run in runs))
