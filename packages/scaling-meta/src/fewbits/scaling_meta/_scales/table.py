"""The flat tensors behind a model's metas, and the one update that serves them all."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fewbits.kernels._shared.protocol import declared

from .._distributed.ranks import Replicas, maximum_over
from .compute import is_usable, scale_to_reach, target_of

if TYPE_CHECKING:
    from .meta import ScalingMeta

FIELDS = "scale", "scale_inv", "amax", "amax_counter"
_FLAT_NAMES = "scales", "scales_inv", "amaxs", "amax_counters"
_CPU = torch.device("cpu")


def initial_values(window_size: int) -> list[Tensor]:
    one = torch.ones((), dtype=torch.float32, device=_CPU)
    return [one, one.clone(), one.new_zeros(window_size), one.new_zeros((), dtype=torch.int32)]


class _Rows(NamedTuple):
    """The metas that share a window size, whatever their key."""

    scales: Tensor
    scales_inv: Tensor
    amaxs: Tensor
    counters: Tensor
    mantissas: Tensor
    exponents: Tensor

    @staticmethod
    def gather(metas: list[ScalingMeta], device: torch.device) -> _Rows:
        fresh = initial_values(metas[0].window_size)
        columns = [
            torch.stack([(first if t.is_meta else t).to(device, first.dtype) for t in tensors])
            for first, *tensors in zip(fresh, *(meta._tensors() for meta in metas), strict=True)
        ]
        targets = zip(*(target_of(meta.qtype, meta.margin) for meta in metas), strict=True)
        for values, dtype in zip(targets, (torch.float32, torch.int32), strict=True):
            columns.append(torch.tensor(values, dtype=dtype, device=device))
        return _Rows(*columns)

    def record(self, seen: Tensor) -> None:
        usable = is_usable(seen)
        shifted = torch.cat([seen[:, None], self.amaxs[:, :-1]], 1)
        torch.where(usable[:, None], shifted, self.amaxs, out=self.amaxs)
        scales = scale_to_reach(shifted.amax(1), self.mantissas, self.exponents)
        torch.where(usable, scales, self.scales, out=self.scales)
        torch.reciprocal(self.scales, out=self.scales_inv)
        self.counters.add_(usable)


@dataclasses.dataclass
class _Place:
    index: int
    seen: Tensor
    addresses: list[int]
    # The meta's tensors, until something is loaded into them, and the row that they were views of.
    tensors: Sequence[Tensor] = ()
    row: tuple[_Rows, int] | None = None

    def values_left_behind(self, meta: ScalingMeta) -> list[Tensor]:
        """The row's values, if the meta still has its tensors, whatever their ``.data`` is now."""
        is_kept = list(map(id, self.tensors)) == list(map(id, meta._tensors()))
        if self.row is None or not is_kept or 0 in self.addresses:
            return []
        rows, row = self.row
        return [column[row] for column in rows[: len(FIELDS)]]


def _addresses(meta: ScalingMeta) -> list[int]:
    # Within a constructor, a deferred tensor does not look meta, but has no address either.
    return [
        0 if tensor.is_meta or declared(tensor, "stands_for") else tensor.data_ptr()
        for tensor in meta._tensors()
    ]


class ScaleTable:
    """Moves, copies and loads replace a module's buffers. ``settle`` makes them views again."""

    def __init__(self, metas: dict[str, list[ScalingMeta]], group: Any = None) -> None:
        self._metas, self.replicas = metas, Replicas(group)
        self._places: dict[ScalingMeta, _Place] = {}
        self._flat: dict[str, dict[str, Any]] = {}
        self._rows: list[_Rows] = []
        self._with_history: set[int] = set()
        self._counters_moved = True
        for meta in itertools.chain(*metas.values()):
            meta._table = self
        # A model that is not yet materialized gets real scales, which are tiny.
        self._flatten(_CPU if all(meta.scale.is_meta for meta in self._everyone()) else None)

    def _everyone(self) -> list[ScalingMeta]:
        """A meta that was registered again belongs to the later table."""
        return [meta for meta in itertools.chain(*self._metas.values()) if meta._table is self]

    def _flatten(self, device: torch.device | None) -> None:
        by_window: dict[int, dict[str, list[ScalingMeta]]] = {}
        for key, metas in self._metas.items():
            if metas := [meta for meta in metas if meta._table is self]:
                by_window.setdefault(metas[0].window_size, {})[key] = metas
        everyone = self._everyone()
        devices = (meta.scale.device for meta in everyone)
        ranking = {"meta": 0, "cpu": 1}
        device = device or max(devices, key=lambda d: ranking.get(d.type, 2), default=_CPU)
        earlier, self._places, self._flat, self._rows = self._places, {}, {}, []
        with torch.inference_mode(False):
            self._seen = torch.zeros(len(everyone), dtype=torch.float32, device=device)
            for keyed in by_window.values():
                self._add_rows(keyed, device)
            for meta, place in self._places.items():
                if meta in earlier and not earlier[meta].seen.is_meta:
                    place.seen.copy_(earlier[meta].seen)
        self.forget_counters()

    def _add_rows(self, keyed: dict[str, list[ScalingMeta]], device: torch.device) -> None:
        together = [meta for metas in keyed.values() for meta in metas]
        self._rows.append(rows := _Rows.gather(together, device))
        for row, meta in enumerate(together):
            meta._home.update(zip(meta._names(), (column[row] for column in rows), strict=False))
            index = len(self._places)
            self._places[meta] = _Place(
                index, self._seen[index], _addresses(meta), meta._tensors(), (rows, row)
            )
        sizes = [len(metas) for metas in keyed.values()]
        for key, *parts in zip(keyed, *(column.split(sizes) for column in rows[:4]), strict=True):
            tensors = dict(zip(_FLAT_NAMES, parts, strict=True))
            self._flat[key] = {"qtype": keyed[key][0].qtype, **tensors}

    def settle(self, metas: Sequence[ScalingMeta], device: torch.device | None = None) -> None:
        """With a device, a table that is still on the host follows its layers there."""
        if device and self._seen.device.type in ("cpu", "meta") and self._seen.device != device:
            self._undo_offloading(metas[0])
            self._flatten(device)
        elif any(self._places[meta].addresses != _addresses(meta) for meta in metas):
            self._undo_offloading(metas[0])
            self._flatten(None)

    def _undo_offloading(self, present: ScalingMeta) -> None:
        """Offloading to disk, as in diffusers, leaves arbitrary ``.data`` in every layer but the
        one at work. If that one came back unchanged, the table holds the others' values."""
        values, tensors = self._places[present].values_left_behind(present), present._tensors()
        if (
            not values
            or 0 in _addresses(present)
            or _addresses(present) == [value.data_ptr() for value in values]
        ):
            return
        if all(torch.equal(t, value.to(t)) for t, value in zip(tensors, values, strict=True)):
            for meta in self._everyone():
                if meta is not present:
                    kept = self._places[meta].values_left_behind(meta)
                    meta._home.update(zip(meta._names(), kept, strict=False))

    def flattened(self) -> dict[str, dict[str, Any]]:
        self.settle(self._everyone())
        return self._flat

    def observe(self, meta: ScalingMeta, amax: Tensor) -> None:
        seen = self._places[meta].seen
        torch.maximum(seen, amax.to(seen).reshape(()), out=seen)

    def update(self) -> None:
        seen = maximum_over(self._seen, self.replicas.groups())
        for rows, part in zip(
            self._rows, seen.split([len(r.scales) for r in self._rows]), strict=True
        ):
            rows.record(part)
        self._seen.zero_()
        self._counters_moved = True

    def has_history(self, meta: ScalingMeta) -> bool:
        """Asking a GPU stalls it, so the answers are kept, and a yes is final."""
        index = self._places[meta].index
        if self._counters_moved and index not in self._with_history:
            counters = torch.cat([rows.counters for rows in self._rows]).tolist()
            self._with_history = {i for i, count in enumerate(counters) if count}
            self._counters_moved = False
        return index in self._with_history

    def forget_counters(self) -> None:
        self._with_history, self._counters_moved = set(), True

    def notice_write(self, meta: ScalingMeta) -> None:
        self._places[meta].tensors = ()
        self.forget_counters()

    def forget_observations(self, meta: ScalingMeta) -> None:
        self._places[meta].seen.zero_()
