"""Names for a model's parts that do not depend on how it is wrapped or split."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch import nn

from fewbits.kernels._shared.patterns import NameIndex

from .. import _internals

_PARALLEL = nn.parallel.DistributedDataParallel, nn.DataParallel


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def module_names(
    operation: str, model: nn.Module, names: Mapping[str, str] | None
) -> dict[nn.Module, str]:
    """Each module under its first name, with children before their parent, as ``apply`` goes."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operation}: model must be an nn.Module, not {type(model).__name__}.")
    renamed = dict(names or {})
    unused = set(renamed)
    found: dict[nn.Module, str] = {}

    def visit(module: nn.Module, local: str, name: str) -> None:
        unused.discard(local)
        name = renamed.get(local, name)
        for part, child in module.named_children():
            is_replica = part == "module" and isinstance(module, _PARALLEL)
            if is_replica or part in _internals.WRAPPED_MODULES:
                part = ""
            if child not in found:
                visit(child, join(local, part), join(name, part))
        found[module] = name

    visit(model, "", "")
    if unused:
        raise ValueError(f"{operation}: names has {sorted(unused)}, which the model does not.")
    return found


def matching(operation: str, what: str, pattern: str, index: NameIndex) -> set[str]:
    """The names that a glob matches, or that lie below one that it matches."""
    found = set(index.matching(pattern, from_root=True))
    if not found:
        some = sorted(index.names)[:8]
        raise ValueError(f"{operation}: {pattern!r} in {what} matches none of {some}.")
    return found


def selected(operation: str, what: str, globs: Iterable[str], names: Iterable[str]) -> set[str]:
    patterns, index = [globs] if isinstance(globs, str) else globs, NameIndex(names)
    return {name for pattern in patterns for name in matching(operation, what, pattern, index)}


def require_distinct(operation: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(
                f"{operation}: two different parts are both named {name!r}, and would draw the "
                "same numbers. Correct names=."
            )
        seen.add(name)
