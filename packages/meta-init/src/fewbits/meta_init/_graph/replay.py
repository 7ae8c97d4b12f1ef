"""Computes versions. Runs only the steps behind them, and frees each value after its last use."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from torch import UntypedStorage

from .steps import Step, Version

_RECENT_COUNT, _RECENT_BYTES, _RECENT_LARGEST = 64, 8 << 20, 6


class RecentValues(dict[Version, UntypedStorage]):
    """An LRU cache, which keeps a loop that reads its own results from taking quadratic time."""

    def offer(self, version: Version, storage: UntypedStorage) -> None:
        self.pop(version, None)
        self[version] = storage
        sizes = [kept.nbytes() for kept in self.values()]
        excess = sum(sizes) - max(_RECENT_BYTES, _RECENT_LARGEST * max(sizes))
        for oldest, size in zip(list(self), sizes, strict=True):
            if excess <= 0 and len(self) <= _RECENT_COUNT:
                break
            del self[oldest]
            excess -= size


class Replay:
    """Counts the uses of each version behind the targets, to free it after the last one."""

    def __init__(self, targets: Iterable[Version], recent: RecentValues | None = None) -> None:
        self._recent = recent
        self._values: dict[Version, UntypedStorage] = {}
        self._uses: dict[Version, int] = {}
        self._wanted: dict[Step, list[int]] = {}
        pending = list(targets)
        while pending:
            version = pending.pop()
            uses = self._uses[version] = self._uses.get(version, 0) + 1
            if uses > 1:
                continue
            if recent is not None and version in recent:
                self._values[version] = recent[version]
                continue
            if version.step not in self._wanted:
                pending += version.step.edits + version.step.reads
            self._wanted.setdefault(version.step, []).append(version.output)

    def take(self, version: Version) -> UntypedStorage:
        """Returns memory that the caller owns."""
        step = version.step
        is_source = not (step.edits or step.reads) and self._recent is None
        if is_source and self._uses[version] == 1 and self._wanted.get(step) == [version.output]:
            return step.run([], [], self._wanted.pop(step))[version.output]  # most weights
        self._compute([version])
        return self._use(version, to_edit=True)

    def read(self, version: Version) -> UntypedStorage:
        """Returns borrowed memory, which the next computation may overwrite."""
        self._compute([version])
        return self._use(version, to_edit=False)

    def inputs(self, step: Step) -> tuple[list[UntypedStorage], list[UntypedStorage]]:
        self._compute([*step.edits, *step.reads])
        # Edits come first, so that a version that is also read gets copied.
        edits = [self._use(version, to_edit=True) for version in step.edits]
        return edits, [self._use(version, to_edit=False) for version in step.reads]

    def _compute(self, pending: list[Version]) -> None:
        due: dict[Step, list[int]] = {}
        while pending:
            version = pending.pop()
            if version not in self._values and version.step in self._wanted:
                due[version.step] = self._wanted.pop(version.step)
                pending += version.step.edits + version.step.reads
        for step in sorted(due, key=lambda step: step.serial):
            self._run(step, due[step])

    def _run(self, step: Step, wanted: list[int]) -> None:
        outputs = step.run(*self.inputs(step), wanted)
        for output in wanted:
            self._values[Version(step, output)] = outputs[output]
            if self._recent is not None:
                self._recent.offer(Version(step, output), outputs[output])

    def _use(self, version: Version, *, to_edit: bool) -> UntypedStorage:
        self._uses[version] -= 1
        is_last = self._uses[version] == 0
        storage = self._values.pop(version) if is_last else self._values[version]
        if to_edit and not is_last:
            return cast(UntypedStorage, storage.clone())
        if self._recent is not None:
            if to_edit:
                self._recent.pop(version, None)
            else:
                self._recent.offer(version, storage)
        return storage
