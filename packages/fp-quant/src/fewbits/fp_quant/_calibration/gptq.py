"""Improves a model's round-to-nearest weights with the Hessians of their inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from torch import Tensor, nn
from tqdm.auto import tqdm

from fewbits.kernels import PackedMatrix, Scheme

from .._internals import own_parameters
from .._slots import Slot
from .._tensor.quantized import QuantizedTensor
from .hessians import Hessian
from .inputs import Input, Runner, evaluating
from .loader import Loader
from .passes import Passes
from .progress import Note, Progress
from .solver import can_search, refine
from .streams import Substitute
from .watcher import Reader

LOOKED_UP = "an embedding, which is only looked up"
_NO_TOKEN, _ONLY_ZEROS, _OVERFLOW = "saw no token", "saw only zeros", "would overflow its dtype"
# Below this, GPTQ does worse than rounding on other tokens, unless the search for scales helps.
_FEWEST_TOKENS, _FEW_TOKENS = 64, "saw too few tokens"


class Job(NamedTuple):
    """A group of tied slots. ``rounded`` gives their weight rounded to nearest, to be improved."""

    group: list[Slot]
    transposed: bool
    rounded: Callable[[], QuantizedTensor]

    def view(self) -> Tensor:
        """The model's own weight as it is now, with its inputs last."""
        weight = self.group[0].tensor.detach()
        return weight.mT if self.transposed else weight


class _Target(NamedTuple):
    """A weight as [experts, outputs, inputs], and the same weight rounded to nearest."""

    stack: Tensor
    packed: PackedMatrix

    def part(self, expert: int) -> tuple[Tensor, PackedMatrix]:
        rows = self.stack.shape[1]
        return self.stack[expert], self.packed.slice_rows(expert * rows, (expert + 1) * rows)


def _apply(hessian: Hessian, targets: dict[str, _Target], search: bool) -> dict[Reader, str | None]:
    """For each reader, None or why it stays rounded to nearest."""
    if not hessian.matrix.diagonal().any():
        return dict.fromkeys(hessian.readers, _ONLY_ZEROS)
    by_scheme: dict[Scheme, list[Reader]] = {}
    outcomes: dict[Reader, str | None] = {}
    for reader in hessian.readers:
        stack, rounded = targets[reader.name]
        is_rare = hessian.tokens < _FEWEST_TOKENS and (len(stack) > 1 or "expert" in reader.name)
        if is_rare and not (search and can_search(rounded.scheme)):
            outcomes[reader] = _FEW_TOKENS
        else:
            by_scheme.setdefault(rounded.scheme, []).append(reader)
    for scheme, readers in by_scheme.items():
        matrices, packed = zip(*(targets[name].part(i) for name, i in readers), strict=True)
        names = [reader.name for reader in readers]
        # By the whole stack's scheme: a slice that cuts a tall block holds a copy of its scales.
        done = refine(matrices, packed, hessian, search and can_search(scheme), names)
        outcomes |= {r: None if ok else _OVERFLOW for r, ok in zip(readers, done, strict=True)}
    return outcomes


def _substitute(jobs: dict[str, Job], done: Progress) -> Substitute:
    values: dict[str, nn.Parameter] = {}

    @contextmanager
    def substituted() -> Iterator[None]:
        with ExitStack() as stack:
            for name in filter(done.notes.__contains__, jobs):
                group = jobs[name].group
                if name not in values:
                    values[name] = nn.Parameter(
                        done.weight(name).dequantize().to(group[0].tensor), False
                    )
                for slot in group:
                    table = own_parameters(slot.module)
                    stack.callback(table.__setitem__, slot.attribute, table[slot.attribute])
                    table[slot.attribute] = values[name]
            yield

    return substituted


def _summary(outcomes: list[str | None]) -> str:
    if len(set(outcomes)) == 1:
        return outcomes[0] or ""
    reasons = [(expert, reason) for expert, reason in enumerate(outcomes) if reason]
    return "; ".join(f"expert {expert} {reason}" for expert, reason in reasons)


def _solve(jobs: dict[str, Job], hessians: Iterable[Hessian], search: bool, done: Progress) -> None:
    weights, targets = {name: job.rounded() for name, job in jobs.items()}, {}
    for name, job in jobs.items():
        view = job.view()
        targets[name] = _Target(view if view.ndim == 3 else view[None], weights[name].packed)
    outcomes: dict[Reader, str | None] = {}
    maxima = dict.fromkeys(jobs, 0.0)
    for hessian in hessians:
        outcomes |= _apply(hessian, targets, search)
        maxima |= {name: max(maxima[name], hessian.amax) for name, _ in hessian.readers}
    notes = {}
    for name, (stack, _) in targets.items():
        reasons = [outcomes.get(Reader(name, i), _NO_TOKEN) for i in range(len(stack))]
        notes[name] = Note(_summary(reasons), maxima[name])
    done.add(weights, notes)


def run_jobs(
    model: nn.Module,
    jobs: dict[str, Job],
    inputs: list[Input] | Runner,
    search: bool,
    progress: bool,
    done: Progress,
    loader: Loader,
) -> None:
    """Adds to ``done`` each weight that it lacks. The model is left as it was."""
    views = {}
    for name, job in jobs.items():
        if not all(isinstance(slot.module, nn.Embedding) for slot in job.group):
            views[name] = job.view
        elif name not in done.notes:
            with loader.holding(block for block, names in loader.absent.items() if name in names):
                done.add({name: job.rounded()}, {name: Note(LOOKED_UP, 0.0)})
    finished = len(views.keys() & done.notes.keys())
    if finished == len(views):
        return

    def use(names: list[str], hessians: Iterable[Hessian]) -> None:
        _solve({name: jobs[name] for name in names}, hessians, search, done)
        bar.update(len(names))

    def substitute(names: list[str]) -> Substitute:
        return _substitute({name: jobs[name] for name in names}, done)

    bar = tqdm(
        None, "Calibrating", len(views), initial=finished, unit="layer", disable=not progress
    )
    with bar, evaluating(model):
        if callable(inputs):
            inputs = Passes(model, views, [], loader).run_with(inputs, use)
        if inputs:
            Passes(model, views, inputs, loader).run(use, substitute, done)


def calibrate(
    model: nn.Module,
    rounded: list[tuple[list[Slot], QuantizedTensor]],
    inputs: list[Input] | Runner,
    search: bool,
    progress: bool,
) -> dict[str, str]:
    """Rewrites the rounded weight of each group of tied slots, and says which were left and why.

    The model is left as it was. A weight with nvfp4 activations also gets its ``input_scale``.
    """

    def job(group: list[Slot], weight: QuantizedTensor) -> Job:
        return Job(group, weight._transposed, lambda: weight)

    jobs, done = {group[0].name: job(group, weight) for group, weight in rounded}, Progress()
    run_jobs(model, jobs, inputs, search, progress, done, Loader())
    for name in jobs:
        done.finished(name)
    reasons = done.reasons
    return {name: reasons[name] for name in jobs if name in reasons}
