"""Records what a model's own initialisers write, so that each rank can compute only its shard.

Initialisers run on stand-ins of the full, unsharded shape. A stand-in is uninitialised CPU memory,
which costs nothing until it is touched. Its ``Draft`` records random fills, constant fills and
scalings, which are later replayed on the rank's shard. Any other op first materializes the
stand-in, so an unusual initialiser costs memory but still gives every layout the same values.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fewbits.kernels._shared.protocol import declared, is_dtensor, local_part

from .. import _internals
from .._keyed.keys import key
from .._keyed.ops import normal_, trunc_normal_, uniform_
from .._keyed.shards import locate

aten = torch.ops.aten
Write = Callable[[Tensor], object]
Fill = Callable[..., Tensor]

_FILLS: dict[Any, Fill] = {aten.uniform_: uniform_, aten.normal_: normal_}
_FACTORIES: dict[Any, Fill] = {
    aten.rand: uniform_,
    aten.rand_like: uniform_,
    aten.randn: normal_,
    aten.randn_like: normal_,
}
_DIRECT_READS = {"numpy", "tolist", "apply_", "__array__", "__deepcopy__"}


def _identity(t: Tensor) -> int:
    """Equal for a plain tensor and its views."""
    kind = declared(t, "stands_for", type(t))
    plain = kind in (Tensor, nn.Parameter) and t.layout == torch.strided
    return _internals.storage_id(t) if plain else id(t)


def _fill_rows(t: Tensor, first: int, end: int, value: float) -> None:
    local, shard = locate("init_model", t)
    if local.numel():
        rows = shard.indices(0, _internals.device_of(local))
        local[(rows >= first) & (rows < end)] = value


class Draft:
    def __init__(self, name: str, target: Tensor, *, keeps_values: bool) -> None:
        self.name, self.target, self.keeps_values = name, target, keeps_values
        self.memory = torch.empty(target.shape, dtype=target.dtype, device="cpu")
        self.stand_in = self.memory.detach()
        if isinstance(target, nn.Parameter):
            self.stand_in = nn.Parameter(self.stand_in, target.requires_grad)
        if is_dtensor(target) or not hasattr(target, "__tensor_flatten__"):
            for attribute in vars(target).keys() - _internals.BOOKKEEPING_ATTRIBUTES:
                vars(self.stand_in)[attribute] = vars(target)[attribute]
        self.writes: list[Write] = []
        self.overwritten = self.materialized = False
        self.draws = 0

    def is_covered_by(self, view: Tensor) -> bool:
        memory = self.memory
        return view.shape == memory.shape and view.is_contiguous() and view.dtype == memory.dtype

    def rows_of(self, view: Tensor) -> tuple[int, int] | None:
        """The range of the first dimension that a view covers, if it is one."""
        width = math.prod(self.memory.shape[1:])
        first, count = int(view.storage_offset()), view.numel()
        if not (self.memory.ndim and width and view.is_contiguous()) or first % width:
            return None
        whole_rows = count % width == 0 and view.dtype == self.memory.dtype
        return (first // width, (first + count) // width) if whole_rows else None

    def overwrite(self, write: Write) -> None:
        write(self.memory.new_empty(1))  # Bad arguments raise now, before the model is touched.
        self.writes, self.overwritten = [write], True

    def materialize(self) -> None:
        if self.materialized:
            return
        self.materialized = True
        if not self.overwritten:
            target: Any = self.target
            if not self.keeps_values:
                self.memory.fill_(math.nan)  # Shows what no initialiser reaches.
            elif _internals.device_of(target).type != "meta":
                self.memory.copy_(target.full_tensor() if is_dtensor(target) else target)
        for write in self.writes:
            write(self.memory)


class Drafting(_internals.TorchDispatchMode):
    """Keys every draw, and defers the writes to drafts that a shard can carry out alone."""

    def __init__(self, seed: int, drafts: list[Draft]) -> None:
        vars(self).update(_internals.MODE_FLAG_STACKS)
        self.seed = seed
        self.drafts = {_identity(draft.memory): draft for draft in drafts}
        self.targets = {_identity(draft.target): draft.name for draft in drafts}
        self.module = ""
        self._scratch_draws: dict[str, int] = {}
        self._paused = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        keyed_trunc_normal = _internals.truncated_normal.replaced_by(self._draw_truncated)
        with keyed_trunc_normal, self, _DirectReads(self):
            yield

    def _draw_truncated(self, tensor: Tensor, *arguments: Any, **_: Any) -> Tensor:
        with self.paused():
            return self._draw(trunc_normal_, tensor, arguments[:4])

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

    def draft_of(self, t: object) -> Draft | None:
        if not isinstance(t, Tensor):
            return None
        identity = _identity(t)
        if identity in self.targets:
            raise RuntimeError(
                f"init_model: the initialiser of {self.module!r} uses a reference to "
                f"{self.targets[identity]!r} that was taken earlier. Read it from its module."
            )
        return self.drafts.get(identity)

    def materialize(self, values: object) -> None:
        with self.paused():
            for value in _internals.tree_leaves(values):
                if draft := self.draft_of(value):
                    draft.materialize()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, func.overloadpacket
        if self._paused:
            return func(*args, **kwargs)
        if func.is_view:
            self.draft_of(args[0])
            return func(*args, **kwargs)
        if kind in _FILLS:
            return self._draw(_FILLS[kind], args[0], args[1:])
        if kind in _FACTORIES and "out" not in kwargs:
            kwargs.pop("generator", None)
            empty = torch.empty_like if isinstance(args[0], Tensor) else torch.empty
            return self._draw(_FACTORIES[kind], empty(args[0], **kwargs), ())
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise NotImplementedError(
                f"init_model: the initialiser of {self.module!r} draws with {func}, which cannot "
                "be keyed. Use uniform_, normal_, trunc_normal_, rand or randn."
            )
        if args and not kwargs and self._defer(kind, *args):
            return args[0]
        self.materialize((args, kwargs))
        return func(*args, **kwargs)

    def _defer(self, kind: Any, t: Any, *arguments: Any) -> bool:
        draft = self.draft_of(t)
        if draft is None or draft.materialized or kind not in (aten.fill_, aten.zero_, aten.mul_):
            return False
        (value,) = arguments or (0,)
        if isinstance(value, Tensor):
            return False
        if kind is not aten.mul_ and draft.is_covered_by(t):
            draft.overwrite(lambda whole: local_part(whole).fill_(value))
        elif not draft.overwritten:
            return False
        elif kind is aten.mul_ and draft.is_covered_by(t) and t.is_floating_point():
            draft.writes.append(lambda whole: local_part(whole).mul_(value))
        elif kind is not aten.mul_ and (rows := draft.rows_of(t)):
            t.new_empty(1).fill_(value)  # Raises now if the value does not fit.
            draft.writes.append(lambda whole: _fill_rows(whole, *rows, value))
        else:
            return False
        return True

    def _draw(self, fill: Fill, t: Tensor, arguments: tuple[float, ...]) -> Tensor:
        """Which key each draw gets is a stored format."""
        draft = self.draft_of(t)
        if draft is None:
            count = self._scratch_draws[self.module] = self._scratch_draws.get(self.module, 0) + 1
            return fill(t, key(self.seed, f"scratch:{self.module}", count), *arguments)
        if not draft.materialized and draft.is_covered_by(t):
            # Nothing has read the earlier draws, so their number must not matter.
            own = key(self.seed, draft.name)
            draft.overwrite(lambda whole: fill(whole, own, *arguments))
            return t
        draft.materialize()
        draft.draws += 1
        return fill(t, key(self.seed, draft.name, draft.draws), *arguments)


class _DirectReads(TorchFunctionMode):
    """These reach a tensor's memory without passing the dispatcher."""

    def __init__(self, drafting: Drafting) -> None:
        super().__init__()
        self.drafting = drafting

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _DIRECT_READS:
            self.drafting.materialize(args)
        return func(*args, **(kwargs or {}))
