"""ScalingMeta, one tensor's scale and amax history, and ScaleTable, which stores many of them.

A meta's tensors are views into its table's flat tensors, so one vectorized update and one
all-reduce serve a whole model. Each class refers to the other, so they share this module.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fewbits.kernels._shared.protocol import declared, local_part

from .._distributed.ranks import Replicas, maximum_over
from .compute import is_usable, power_of_two_scale, require_margin, target_of
from .dtypes import Dtypes, require_qtype

FIELDS = "scale", "scale_inv", "amax", "amax_counter"
_FLAT_NAMES = "scales", "scales_inv", "amaxs", "amax_counters"
_MAX_WINDOW = 1 << 16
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
        scales = power_of_two_scale(shifted.amax(1), self.mantissas, self.exponents)
        torch.where(usable, scales, self.scales, out=self.scales)
        torch.reciprocal(self.scales, out=self.scales_inv)
        self.counters.add_(usable)


@dataclasses.dataclass
class _Place:
    """Where one meta is in its table. ``seen`` is its largest amax since the last update."""

    index: int
    seen: Tensor
    addresses: list[int]
    # The meta's tensors, until something is loaded into them, and the row that they were views of.
    tensors: Sequence[Tensor] = ()
    row: tuple[_Rows, int] | None = None

    def values_in_table(self, meta: ScalingMeta) -> list[Tensor]:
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
    """The flat tensors of metas that are updated together.

    ``to()``, copies and loads replace a module's buffers. ``sync`` makes them views again.
    """

    _shown: frozenset[ScalingMeta] = frozenset()  # their newest amax is provisional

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
        self._flatten(_CPU if all(meta.scale.is_meta for meta in self._members()) else None)

    def _members(self) -> list[ScalingMeta]:
        """A meta that was registered again belongs to the later table."""
        return [meta for meta in itertools.chain(*self._metas.values()) if meta._table is self]

    def _flatten(self, device: torch.device | None) -> None:
        by_window: dict[int, dict[str, list[ScalingMeta]]] = {}
        for key, metas in self._metas.items():
            if metas := [meta for meta in metas if meta._table is self]:
                by_window.setdefault(metas[0].window_size, {})[key] = metas
        everyone = self._members()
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
        self.invalidate_history_cache()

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

    def sync(self, metas: Sequence[ScalingMeta], device: torch.device | None = None) -> None:
        """With a device, a table that is still on the host follows its layers there."""
        if device and self._seen.device.type in ("cpu", "meta") and self._seen.device != device:
            self._undo_offloading(metas[0])
            self._flatten(device)
        elif any(self._places[meta].addresses != _addresses(meta) for meta in metas):
            self._undo_offloading(metas[0])
            self._flatten(None)

    def _undo_offloading(self, present: ScalingMeta) -> None:
        """Offloading to disk, as in diffusers, leaves garbage in the ``.data`` of all layers but
        the running one. If its values still equal the table's, so should the other layers'."""
        values, tensors = self._places[present].values_in_table(present), present._tensors()
        addresses = _addresses(present)
        if not values or 0 in addresses or addresses == [value.data_ptr() for value in values]:
            return
        if all(torch.equal(t, value.to(t)) for t, value in zip(tensors, values, strict=True)):
            for meta in self._members():
                if meta is not present:
                    kept = self._places[meta].values_in_table(meta)
                    meta._home.update(zip(meta._names(), kept, strict=False))

    def flattened(self) -> dict[str, dict[str, Any]]:
        self.sync(self._members())
        return self._flat

    def observe(self, meta: ScalingMeta, amax: Tensor) -> None:
        seen = self._places[meta].seen
        torch.maximum(seen, amax.to(seen).reshape(()), out=seen)

    def show(self, meta: ScalingMeta, amax: Tensor) -> None:
        """Observes, and advances the window at once, even by a zero. Scales wait for the update."""
        self.observe(meta, amax)
        if meta not in self._shown:
            self._shown |= {meta}
            meta.amax.copy_(meta.amax.roll(1))
        meta.amax[0] = self._places[meta].seen.nan_to_num(0, 0)

    def update(self) -> None:
        seen = maximum_over(self._seen, self.replicas.groups())
        for meta in (meta for meta in self._shown if meta._table is self):
            # The amax of all ranks takes the place of this rank's.
            meta.amax[0] = 0
            is_replaced = is_usable(seen[self._places[meta].index])
            meta.amax.copy_(torch.where(is_replaced, meta.amax.roll(-1), meta.amax))
        self._shown = frozenset()
        parts = seen.split([len(rows.scales) for rows in self._rows])
        for rows, part in zip(self._rows, parts, strict=True):
            rows.record(part)
        self._seen.zero_()
        self._counters_moved = True

    def has_history(self, meta: ScalingMeta) -> bool:
        """Cached, since reading a counter synchronizes the GPU. An update never undoes a True."""
        index = self._places[meta].index
        if self._counters_moved and index not in self._with_history:
            counters = torch.cat([rows.counters for rows in self._rows]).tolist()
            self._with_history = {i for i, count in enumerate(counters) if count}
            self._counters_moved = False
        return index in self._with_history

    def invalidate_history_cache(self) -> None:
        self._with_history, self._counters_moved = set(), True

    def notice_write(self, meta: ScalingMeta, *, forget_observations: bool) -> None:
        self._places[meta].tensors = ()
        self.invalidate_history_cache()
        if forget_observations:
            self._places[meta].seen.zero_()
            self._shown -= {meta}


class _Field:
    """Assignment copies, so that the tensor stays a view into its table."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, meta: Any, owner: type) -> Tensor:
        return cast(Tensor, self if meta is None else meta._tensor(meta._prefix + self._name))

    def __set__(self, meta: ScalingMeta, value: Tensor | float) -> None:
        getattr(meta, self._name).copy_(torch.as_tensor(value).detach())
        meta._notify_write()


class ScalingMeta:
    """A scale that multiplies values, its inverse, and the last ``window_size`` amax values.

    The newest amax is first, and ``amax_counter`` counts all that were ever recorded.
    """

    scale, scale_inv, amax, amax_counter = _Field(), _Field(), _Field(), _Field()

    def __init__(self, qtype: Dtypes, *, window_size: int = 1, margin: int = 0) -> None:
        require_qtype("ScalingMeta", qtype)
        require_margin("ScalingMeta", margin)
        if type(window_size) is not int or not 0 < window_size <= _MAX_WINDOW:
            raise ValueError(
                f"ScalingMeta: window_size must be an int from 1 to {_MAX_WINDOW}, not "
                f"{window_size!r}."
            )
        self.qtype, self.window_size, self.margin = qtype, window_size, margin
        # Where the tensors are kept: here, or among a module's buffers, which torch may replace.
        self._home: dict[str, Any] = dict(zip(FIELDS, initial_values(window_size), strict=True))
        self._prefix = ""
        self._table: ScaleTable | None = None

    def observe(self, amax: Tensor | float) -> None:
        """Observes an amax. The next update adds the largest one observed to the history."""
        self._synced_table().observe(self, torch.as_tensor(amax).detach())

    def update(self) -> None:
        """Updates this meta, and all that were registered with it. See ``ModelState.update``."""
        self._synced_table().update()

    def reset(self) -> None:
        """Forgets the history."""
        for tensor, value in zip(self._tensors(), initial_values(self.window_size), strict=True):
            tensor.copy_(value)
        self._notify_write(forget_observations=True)

    def clone(self) -> ScalingMeta:
        """An unregistered copy, which updates of the original do not affect."""
        twin = ScalingMeta(self.qtype, window_size=self.window_size, margin=self.margin)
        twin._home = dict(zip(FIELDS, (tensor.clone() for tensor in self._tensors()), strict=True))
        return twin

    def __repr__(self) -> str:
        return f"ScalingMeta({self.qtype}, window_size={self.window_size}, margin={self.margin})"

    def _names(self) -> list[str]:
        return [self._prefix + field for field in FIELDS]

    def _tensors(self) -> list[Tensor]:
        return [self._tensor(name) for name in self._names()]

    def _tensor(self, name: str) -> Tensor:
        tensor: Tensor = self._home[name]
        if type(tensor) is not Tensor:  # tensor parallelism wraps every buffer in a DTensor
            self._home[name] = tensor = local_part(tensor)
        return tensor

    def _move_storage(self, home: dict[str, Any], prefix: str) -> None:
        tensors = [self._home.pop(name) for name in self._names()]
        self._home, self._prefix = home, prefix
        home.update(zip(self._names(), tensors, strict=True))

    def _synced_table(self, device: torch.device | None = None) -> ScaleTable:
        table = self._table or ScaleTable({"": [self]})
        table.sync([self], device)
        return table

    def _notify_write(self, *, forget_observations: bool = False) -> None:
        if self._table is not None:
            self._table.notice_write(self, forget_observations=forget_observations)
