"""Loads a checkpoint by recording it: each stored tensor is a copy that is not made yet.

A copy over a whole storage drops the steps before it, which is how initialisation is skipped.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._graph.memory import CPU, Layout, as_bytes, device_of, storage_of
from .._graph.placeholders import cell_of, placeholder
from .._graph.steps import Cell, FunctionStep, Version
from .._internals import BareKernels
from .._tensor.deferred import as_deferred
from .checkpoint import DTYPES, FLOATS, Checkpoint, Entry, have_same_bits
from .discovery import HeldTensor, cells_of, is_dtensor


def listed(names: Iterable[str], most: int = 20) -> str:
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


class Loading:
    """Matches a checkpoint to a module. Nothing changes until ``applied`` is entered."""

    def __init__(self, module: nn.Module, deferred: list[HeldTensor], checkpoint: Checkpoint):
        state, entries = module.state_dict(keep_vars=True), checkpoint.entries
        loadable = {id(holding.tensor) for holding in deferred}
        matched = [name for name in state if name in entries]
        if not matched:
            raise ValueError(
                f"materialize_module: the checkpoint has none of the module's tensors. It has "
                f"{listed(entries, 3) or 'none'}, and the module has {listed(state, 3) or 'none'}."
            )
        self._pairs: dict[int, tuple[Tensor, Entry]] = {}
        for tensor, entry in ((state[name], entries[name]) for name in matched):
            if id(tensor) in loadable:
                _check(tensor, entry)
                _, first = self._pairs.setdefault(id(tensor), (tensor, entry))
                if first is not entry:
                    _check_tie(first, entry)
        with BareKernels():
            filled = {
                cell
                for tensor, _ in self._pairs.values()
                if (cell := cell_of(tensor)) and Layout.of(tensor).covers(cell.nbytes)
            }
        missing = {
            holding.name: holding.tensor
            for holding in deferred
            if holding.is_persistent
            and id(holding.tensor) not in self._pairs
            and holding.name not in checkpoint.optional
            and cell_of(holding.tensor) not in filled
        }
        unused = sorted(entries.keys() - set(matched))
        _check_fit([entries[n] for n in matched], [entries[n] for n in unused], missing)
        self._notes = {
            "Not in the checkpoint, and so initialised": list(missing),
            "Not loaded, because they are made by a hook or are real already": [
                name for name in matched if id(state[name]) not in self._pairs
            ],
            "Guarded, but rounded in the checkpoint": [
                holding.name
                for holding in deferred
                if id(holding.tensor) in self._pairs
                and holding.is_guarded
                and _has_lower_precision(*self._pairs[id(holding.tensor)])
            ],
            "In the checkpoint, but not in the module": unused,
            **checkpoint.notes,
        }

    @property
    def report(self) -> str:
        return " ".join(f"{what}: {listed(names)}." for what, names in self._notes.items() if names)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """On an error, undoes the load. On success, the caller must have computed every cell."""
        with contextlib.ExitStack() as undo:
            for tensor, entry in self._pairs.values():
                for cell in cells_of(tensor):
                    _back_up(cell, undo)
                _load(tensor, entry)
            yield
            undo.pop_all()


def _back_up(cell: Cell, undo: contextlib.ExitStack) -> None:
    undo.callback(setattr, cell, "contents", cell.contents)
    if not isinstance(cell.contents, Version):
        with BareKernels():
            undo.callback(as_bytes(cell.contents).copy_, as_bytes(cell.contents).clone())


def _check_fit(used: list[Entry], unused: list[Entry], missing: dict[str, Tensor]) -> None:
    """A new head or a part of a model leaves tensors over on one side, or a few on each."""
    if not (unused and missing):
        return
    sizes = [[math.prod(entry.shape) for entry in side] for side in (used, unused)]
    sizes.append([tensor.size().numel() for tensor in missing.values()])
    # Both measures count, since one embedding can outweigh all the layers.
    for loaded, *left_over in [len(side) for side in sizes], [sum(side) for side in sizes]:
        if min(left_over) > loaded:
            raise ValueError(
                f"materialize_module: the checkpoint does not fit the module. Only {len(used)} "
                f"tensors match. It has {len(unused)} others, such as {unused[0].name!r}, and "
                f"lacks {len(missing)} of the module's, such as {next(iter(missing))!r}. To load "
                "the matching ones anyway, save them in a file of their own."
            )


def _check(tensor: Tensor, entry: Entry) -> None:
    subject = f"materialize_module: {entry.name!r}"
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{subject} has no shape yet. Run its lazy module once in the context.")
    if entry.shape != tuple(tensor.shape):
        raise ValueError(
            f"{subject} has shape {entry.shape} in '{entry.path}', but {tuple(tensor.shape)} in "
            "the module."
        )
    # Integers and 8-bit floats in a checkpoint are usually codes, which mean nothing unscaled.
    is_plain_cast = entry.dtype in FLOATS and tensor.dtype in FLOATS.values()
    if not is_plain_cast and DTYPES.get(entry.dtype) != tensor.dtype:
        raise ValueError(
            f"{subject} is {entry.dtype} in '{entry.path}', but {tensor.dtype} in the module. "
            "Only float64, float32, float16 and bfloat16 are cast to one another."
        )


def _has_lower_precision(tensor: Tensor, entry: Entry) -> bool:
    stored = FLOATS.get(entry.dtype)
    return stored is not None and torch.finfo(stored).eps > torch.finfo(tensor.dtype).eps


def _check_tie(first: Entry, second: Entry) -> None:
    if not have_same_bits(first, second):
        raise ValueError(
            f"materialize_module: {first.name!r} and {second.name!r} are tied in the module, but "
            "differ in the checkpoint. Build the module without the tie."
        )


def _read(entry: Entry, dtype: torch.dtype) -> torch.UntypedStorage:
    stored = entry.read()
    value = stored.to(dtype)
    narrows = value is not stored and torch.finfo(dtype).max < torch.finfo(stored.dtype).max
    may_overflow = narrows and value.numel() and not all(map(torch.isfinite, value.aminmax()))
    if may_overflow and not torch.equal(value.isinf(), stored.isinf()):
        raise ValueError(
            f"materialize_module: {entry.name!r} in '{entry.path}' holds values too large for "
            f"{dtype}. Give the module a wider dtype."
        )
    # safetensors' own memory cannot be resized, which FSDP and quantizers expect.
    return storage_of(value.clone() if value is stored else value)


def _load(tensor: Any, entry: Entry) -> None:
    dtype = tensor.dtype
    with BareKernels():
        layout = Layout.of(torch.empty(entry.shape, dtype=dtype, device="meta"))
        version = Version(FunctionStep(lambda: _read(entry, dtype)))
        cell = cell_of(tensor)
        is_whole = cell and cell.nbytes == layout.end and layout.reads_like(Layout.of(tensor))
        if cell and is_whole and not cell.is_resident and device_of(tensor) == CPU:
            cell.contents = version
            return
        stored = as_deferred(placeholder(version, layout, layout.end, CPU))
    with torch.no_grad():
        if is_dtensor(tensor):
            from torch.distributed.tensor import distribute_tensor

            mesh, placements = tensor.device_mesh, tensor.placements
            stored = distribute_tensor(stored, mesh, placements, src_data_rank=None)
            tensor, stored = tensor.to_local(), stored.to_local()
        tensor.detach().copy_(stored)
