"""guard: protection by name for the tensors of an existing model."""

from __future__ import annotations

import difflib
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import Tensor, nn

from ._module_guard import guard_of, guarded_slots, install_guard
from ._name_index import candidates
from ._parallel_parameter import ParallelParameter
from ._slots import Slot, check_module, modules_of, slots_of, unparametrized

M = TypeVar("M", bound=nn.Module)


def guard(module: M, *names: str) -> M:
    """Makes the named parameters and buffers keep their present dtype, and returns ``module``.

    A name is a dotted name or a glob, and must match whole, consecutive parts of a tensor's name.
    One that matches nothing is a ValueError, and then nothing is guarded. Invariant tensors, and
    whatever is tied to a guarded tensor, are guarded too. Guarded tensors still move between
    devices, and the forward pass is untouched.
    """
    check_module(module, "guard")
    for name in names:
        if not isinstance(name, str):
            raise TypeError(
                f"guard: each name must be a str, not {type(name).__name__}. "
                "Write guard(module, 'a', 'b')."
            )
    slots, named = slots_of(module), set[Slot]()
    for name, likely in zip(names, candidates([slot.name for slot in slots], names), strict=True):
        if not (matched := [slots[at] for at in likely if _matches(slots[at].name, name)]):
            raise _no_match(module, slots, name)
        named.update(matched)
    for slot in named:
        if slot.tensor is not None and nn.parameter.is_lazy(slot.tensor):
            raise ValueError(f"guard: {slot.name!r} is lazy. Run the model once first.")

    dtypes = guarded_slots(module)
    dtypes |= {slot: None if slot.tensor is None else slot.tensor.dtype for slot in named}
    dtypes_by_tensor = {id(slot.tensor): dtypes[slot] for slot in dtypes if slot.tensor is not None}
    for slot in slots:
        if slot in dtypes or id(slot.tensor) in dtypes_by_tensor:
            dtype = dtypes[slot] if slot in dtypes else dtypes_by_tensor[id(slot.tensor)]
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


def _no_match(module: nn.Module, slots: list[Slot], pattern: str) -> ValueError:
    message = f"guard: {pattern!r} matches no parameter or buffer."
    for prefix, part in modules_of(module):
        for attribute, value in vars(part).items():
            if isinstance(value, Tensor) and _matches(prefix + attribute, pattern):
                return ValueError(
                    f"{message} {prefix + attribute!r} is a plain attribute, which casts and "
                    "moves do not touch. Register it as a buffer if it should follow the device."
                )
    if near := _near_matches(pattern, [slot.name for slot in slots]):
        message += f" Near matches: {', '.join(near)}."
    elif slots:
        message += f" Its names look like {', '.join(slot.name for slot in slots[:3])}."
    return ValueError(message)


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
