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

from .memory import storage_of

Outputs = Mapping[int, UntypedStorage]  # by their positions among a step's outputs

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
    ) -> Outputs:
        raise NotImplementedError


class FunctionStep(Step):
    """Makes one storage by calling a function on the storages that it reads, if any."""

    __slots__ = ("_make",)

    def __init__(self, make: Callable[..., UntypedStorage], *reads: Version) -> None:
        super().__init__(reads=reads)
        self._make = make

    def run(self, edits: object, reads: list[UntypedStorage], wanted: object) -> Outputs:
        return {0: self._make(*reads)}


class Unwritten(FunctionStep):
    """What ``torch.empty`` leaves. It reads as zeros."""

    __slots__ = ()


def zeros(nbytes: int, device: torch.device, kind: type[FunctionStep]) -> Version:
    return Version(kind(lambda: storage_of(torch.zeros(nbytes, dtype=torch.uint8, device=device))))


def constant(storage: UntypedStorage) -> Version:
    """Takes the storage over: nobody else may write to it."""
    return Version(FunctionStep(storage.clone))


class UnavailableError(RuntimeError):
    pass


def unavailable(reason: str) -> Version:
    """A value that would differ from the eager one. Only an attempt to compute it is an error."""

    def refuse() -> UntypedStorage:
        raise UnavailableError(f"init_meta_context: {reason}")

    return Version(FunctionStep(refuse))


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
    def step(self) -> Step | None:
        """The step that makes the contents, unless they are resident."""
        return self.contents.step if isinstance(self.contents, Version) else None

    @property
    def version(self) -> Version:
        """The contents as they are now, whatever is written later."""
        if isinstance(self.contents, Version):
            return self.contents
        return constant(self.contents.clone())
