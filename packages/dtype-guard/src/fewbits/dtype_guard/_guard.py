"""guard: protection by name for the tensors of an existing model."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import Tensor, nn

from ._mixing import model_dtype, required_dtype
from ._module_guard import guard_of, guarded_slots, install_guard
from ._name_index import candidates
from ._output_cast import OutputCast, output_cast_of
from ._parallel_parameter import ParallelParameter
from ._slots import Slot, check_module, modules_of, slots_of, unparametrized, user_of

M = TypeVar("M", bound=nn.Module)


def guard(module: M, *names: str | type[nn.Module], cast_outputs: bool = False) -> M:
    """Makes the named parameters and buffers keep their present dtype, and returns ``module``.

    A name is a dotted name or a glob, which must match whole, consecutive parts of a tensor's name,
    or a class, which matches all tensors in and below its instances. One that matches nothing is a
    ValueError, and then nothing is guarded. Invariant tensors, and whatever is tied to a guarded
    tensor, are guarded too. Guarded tensors still move between devices.

    The forward pass is untouched, unless ``cast_outputs`` is set. Then each module that holds a
    named tensor answers in the dtype of its first floating-point input. Without names, that goes
    for each module that holds a guarded tensor.
    """
    check_module(module, "guard")
    globs = [name for name in names if isinstance(name, str)]
    classes = tuple(it for it in names if isinstance(it, type) and issubclass(it, nn.Module))
    for name in names:
        if not isinstance(name, str) and name not in classes:
            found = f"the class {name.__name__}" if isinstance(name, type) else type(name).__name__
            raise TypeError(
                f"guard: each name must be a str or a class of modules, not {found}. "
                "Write guard(module, 'a', nn.LayerNorm)."
            )
    slots, named = slots_of(module), set[Slot]()
    for glob, likely in zip(globs, candidates([slot.name for slot in slots], globs), strict=True):
        if not (matched := [slots[at] for at in likely if _matches(slots[at].name, glob)]):
            raise _no_match(module, slots, glob)
        named.update(matched)
    for kind in classes:
        named.update(_slots_of_instances(module, slots, kind))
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
    chosen = named if names else dtypes
    _install_output_casts(module, slots, chosen if cast_outputs else ())
    return module


def _slots_of_instances(root: nn.Module, slots: list[Slot], kind: type[nn.Module]) -> list[Slot]:
    inside = {id(it) for part in root.modules() if isinstance(part, kind) for it in part.modules()}
    if not (matched := [slot for slot in slots if slot.owner_id in inside]):
        present = sorted({type(slot.owner).__name__ for slot in slots})
        raise ValueError(
            f"guard: the model has no {kind.__name__} that holds a parameter or buffer. "
            f"Its tensors are in modules of these classes: {', '.join(present) or 'none'}."
        )
    return matched


def _install_output_casts(root: nn.Module, slots: list[Slot], chosen: Collection[Slot]) -> None:
    """Also renews the earlier ones, whose modules may have just been guarded in another dtype."""
    tensors = {id(slot.tensor) for slot in chosen if slot.tensor is not None}
    users = {user_of(slot) for slot in slots if id(slot.tensor) in tensors}
    parts = [part for prefix, part in modules_of(root) if prefix in users or output_cast_of(part)]
    if not parts:
        return
    guarded = guarded_slots(root)
    around = model_dtype(slots, guarded, {})
    for part in parts:
        install_guard(part)
        own, earlier = required_dtype(part, guarded), output_cast_of(part)
        known = earlier.model_dtype if earlier else None
        OutputCast(own, around or known or own).install(part)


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
