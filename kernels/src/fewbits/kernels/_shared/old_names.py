"""Lets pickles find classes and functions that have moved since the pickles were written."""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch


def _look_up(package: str, table: Mapping[str, str], module: str, name: str) -> Any:
    if (place := table.get(f"{module}:{name}")) is None:
        raise AttributeError(f"module '{package}.{module}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"{package}.{place}")


def keep_old_names(package: str, table: Mapping[str, str], *, safe: Sequence[str] = ()) -> None:
    """``table`` maps each old ``module:name`` in the package to its present one.

    An old module that still exists must be imported already. A new one is imported on first use.
    The old names in ``safe`` also load with ``weights_only=True``, which a user's ``safe_globals``
    cannot allow, because it goes by the present name.
    """
    for module in {place.partition(":")[0] for place in table}:
        holder = sys.modules.setdefault(f"{package}.{module}", ModuleType(f"{package}.{module}"))
        vars(holder)["__getattr__"] = functools.partial(_look_up, package, table, module)
    for module, name in (place.split(":") for place in safe):
        moved = _look_up(package, table, module, name)
        torch.serialization.add_safe_globals([(moved, f"{package}.{module}.{name}")])
