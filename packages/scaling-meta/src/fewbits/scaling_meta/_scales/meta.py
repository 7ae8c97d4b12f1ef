"""One tensor's scale and history."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

from .._distributed.dtensor import local_part
from .compute import require_margin
from .dtypes import Dtypes, require_qtype
from .table import FIELDS, ScaleTable, initial_values

_MAX_WINDOW = 1 << 16


class _Field:
    """Assignment copies, so that the tensor stays a view into its table."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, meta: Any, owner: type) -> Tensor:
        return cast(Tensor, self if meta is None else meta._tensor(meta._prefix + self._name))

    def __set__(self, meta: ScalingMeta, value: Tensor | float) -> None:
        getattr(meta, self._name).copy_(torch.as_tensor(value).detach())
        meta._forget_counter()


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
        """Notes a largest magnitude. The next update records the largest that was noted."""
        self._settled_table().observe(self, torch.as_tensor(amax).detach())

    def update(self) -> None:
        """Updates this meta, and all that were registered with it. See ``ModelState.update``."""
        self._settled_table().update()

    def reset(self) -> None:
        """Forgets the history."""
        for tensor, value in zip(self._tensors(), initial_values(self.window_size), strict=True):
            tensor.copy_(value)
        self._forget_counter()
        self._forget_observations()

    def clone(self) -> ScalingMeta:
        """A copy that no update moves."""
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

    def _move_home(self, home: dict[str, Any], prefix: str) -> None:
        tensors = [self._home.pop(name) for name in self._names()]
        self._home, self._prefix = home, prefix
        home.update(zip(self._names(), tensors, strict=True))

    def _settled_table(self, device: torch.device | None = None) -> ScaleTable:
        table = self._table or ScaleTable({"": [self]})
        table.settle([self], device)
        return table

    def _forget_counter(self) -> None:
        if self._table is not None:
            self._table.notice_write(self)

    def _forget_observations(self) -> None:
        if self._table is not None:
            self._table.forget_observations(self)
