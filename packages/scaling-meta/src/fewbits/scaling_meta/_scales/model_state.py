"""Gathers all the ScalingMetas of a model into one table, as MS-AMP's ModelState does."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .._distributed.ranks import require_group
from .meta import ScaleTable, ScalingMeta
from .module import ScalingModule


def flatten_metas(named_modules: Iterable[tuple[str, Any]], group: Any) -> ScaleTable:
    keyed: dict[str, list[ScalingMeta]] = {}
    owners: dict[ScalingMeta, str] = {}
    modules = [(n, m) for n, m in named_modules if isinstance(_metas_of(m), Mapping)]
    for name, module in modules:
        for key, meta in module.scaling_metas.items():
            if not isinstance(meta, ScalingMeta):
                raise TypeError(
                    f"register_scaling_metas: {key!r} of {name!r} is {meta!r}, not a ScalingMeta."
                )
            if meta in owners:
                continue
            owners[meta] = name
            keyed.setdefault(key, []).append(meta)
            first = keyed[key][0]
            if (meta.qtype, meta.window_size) != (first.qtype, first.window_size):
                raise ValueError(
                    f"register_scaling_metas: the metas under {key!r} must have one qtype and "
                    f"window size, but {owners[first]!r} has {first} and {name!r} has {meta}."
                )
    for _, module in modules:
        if isinstance(module, ScalingModule):
            module._store_metas_in_buffers()
    if group is None:  # registering again keeps the earlier process group
        earlier = (g for meta in owners if meta._table for g in meta._table.replicas.given)
        group = next(earlier, None)
    return ScaleTable(keyed, group)


def _metas_of(module: object) -> object:
    return getattr(module, "scaling_metas", None)


class ModelState:
    """A handle on one model's metas. Registering another model leaves the first one working."""

    def __init__(self) -> None:
        self._table: ScaleTable | None = None

    @classmethod
    def of(cls, model: Any) -> ModelState:
        """The state that ``convert``, or the last registration, gave this model."""
        every = (_metas_of(module) for _, module in model.named_modules())
        tables = {m._table for metas in every if isinstance(metas, Mapping) for m in metas.values()}
        if len(tables) > 1 or None in tables:
            raise ValueError(
                "ModelState.of: the model's metas were not registered together. Call "
                "ModelState().register_scaling_metas(model)."
            )
        state = cls()
        state._table = next(iter(tables), None)
        return state

    def register_scaling_metas(self, model: Any, group: Any = None) -> None:
        """Makes each meta a view into flat tensors. ``model`` needs only ``named_modules()``.

        Updates take the largest amax among the ranks of the process ``group``.
        """
        require_group("register_scaling_metas", group)
        self._table = flatten_metas(model.named_modules(), group)

    @property
    def flattened_scaling_metas(self) -> dict[str, dict[str, Any]]:
        """For each key: ``qtype``, ``scales``, ``scales_inv``, ``amaxs`` and ``amax_counters``."""
        return {} if self._table is None else self._table.flattened()

    def update(self) -> None:
        """Records what each meta has observed, and derives its scale from its window.

        A meta that observed nothing, zero, NaN or infinity does not move. Converted layers need no
        call: each backward pass ends with this.
        """
        if self._table is not None:
            self._table.update()


model_state = ModelState()
