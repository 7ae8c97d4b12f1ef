"""The graph: immutable steps, and for each deferred storage a cell with its latest version.

Nothing holds the whole graph. A step lives while a cell or a later step refers to it, so the steps
behind overwritten or dropped values are garbage collected.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import UntypedStorage

from .memory import allocate, as_bytes, copy_of

_serials = itertools.count()


class Bounds(NamedTuple):
    """Every element of a storage, read as ``dtype``, lies in this closed range."""

    dtype: torch.dtype
    low: float
    high: float


class Version(NamedTuple):
    """The bytes of a storage at one moment: an output of a step."""

    step: Step
    output: int = 0


class Step:
    """Makes storages. It may change its ``edits`` in place, but not its ``reads``."""

    __slots__ = ("bounds", "edits", "origin", "reads", "serial")

    def __init__(self, edits: Sequence[Version] = (), reads: Sequence[Version] = ()) -> None:
        self.edits, self.reads = tuple(edits), tuple(reads)
        self.serial: int = next(_serials)
        # The oldest step behind this one. Values that share it are best made one after another.
        self.origin: int = min((v.step.origin for v in (*edits, *reads)), default=self.serial)
        self.bounds: Bounds | None = None

    def run(
        self, edits: list[UntypedStorage], reads: list[UntypedStorage], wanted: Sequence[int]
    ) -> Mapping[int, UntypedStorage]:
        raise NotImplementedError


class Source(Step):
    """A step without inputs."""

    __slots__ = ("_make",)

    def __init__(self, make: Callable[[], UntypedStorage]) -> None:
        super().__init__()
        self._make = make

    def run(self, *_: object) -> Mapping[int, UntypedStorage]:
        return {0: self._make()}


class Unwritten(Source):
    """What ``torch.empty`` leaves. It reads as zeros."""

    __slots__ = ()


def _zeroed(nbytes: int, device: torch.device) -> UntypedStorage:
    return as_bytes(allocate(nbytes, device)).zero_().untyped_storage()


def unwritten(nbytes: int, device: torch.device) -> Version:
    return Version(Unwritten(lambda: _zeroed(nbytes, device)))


def zeros(nbytes: int, device: torch.device) -> Version:
    return Version(Source(lambda: _zeroed(nbytes, device)))


def constant(storage: UntypedStorage) -> Version:
    """Takes the storage over: nobody else may write to it."""
    return Version(Source(lambda: copy_of(storage)))


class UnavailableError(RuntimeError):
    pass


def unavailable(reason: str) -> Version:
    """A value that would differ from the eager one. Only an attempt to compute it is an error."""

    def refuse() -> UntypedStorage:
        raise UnavailableError(f"init_meta_context: {reason}")

    return Version(Source(refuse))


class Cell:
    """The contents of one deferred storage, shared by all its views.

    They are a version, or else real memory that others can see too: a NumPy array's, or that of a
    materialized alias. Writes to such a resident cell happen at once.
    """

    __slots__ = ("contents", "device", "nbytes")

    def __init__(self, contents: Version | UntypedStorage, nbytes: int, device: torch.device):
        self.contents, self.nbytes, self.device = contents, nbytes, device

    @property
    def is_resident(self) -> bool:
        return not isinstance(self.contents, Version)

    @property
    def version(self) -> Version:
        """The contents as they are now, whatever is written later."""
        if isinstance(self.contents, Version):
            return self.contents
        return constant(copy_of(self.contents))
