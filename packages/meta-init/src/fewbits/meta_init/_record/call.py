"""The step that runs one of torch's operators again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._graph.memory import Layout, allocate, device_of, snapshot, storage_of
from .._graph.placeholders import Wrap, cell_of, placeholder
from .._graph.steps import Cell, Outputs, Step, UnavailableError, Version, constant
from .._internals import Op
from .._rng.reservations import copy_generator
from .aliasing import adopt_layout
from .operators import Kwargs, substitute, tensors_in, traits_of


class Request(NamedTuple):
    """An op to record, with the cells that it writes to and the device of its results."""

    op: Op
    args: Any
    kwargs: Kwargs
    cells: list[Cell]
    device: torch.device


class Operand(NamedTuple):
    """A tensor argument. Slots count the written storages, and then those that are only read."""

    slot: int
    layout: Layout


class Written(NamedTuple):
    """A storage that the op writes to, or of which it needs only the size."""

    edit: int | None  # its place among the step's edits; None if the old contents do not matter
    nbytes: int
    device: torch.device


class Settings(NamedTuple):
    """The global settings that decide a result's dtype or its order of accumulation."""

    default_dtype: torch.dtype
    threads: int
    grad_enabled: bool

    @classmethod
    def current(cls) -> Settings:
        return cls(torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled())

    def restore(self) -> None:
        # Other threads see the first two, so they are set only if they differ.
        if self.default_dtype != torch.get_default_dtype():
            torch.set_default_dtype(self.default_dtype)
        if self.threads != torch.get_num_threads():
            torch.set_num_threads(self.threads)
        torch.set_grad_enabled(self.grad_enabled)


class Call(Step):
    """Its outputs are the storages that the op writes to, and then those of its new tensors."""

    __slots__ = ("arguments", "generator", "op", "results", "settings", "written")

    def __init__(self, request: Request) -> None:
        op, args, kwargs, cells, _ = request
        traits = traits_of(op)
        edits: list[Version] = []
        reads: list[Version] = []
        self.written: list[Written] = []
        for cell in cells:
            if traits.overwrites and _is_replaced(cell, args):
                self.written.append(Written(None, cell.nbytes, cell.device))
            else:
                self.written.append(Written(len(edits), cell.nbytes, cell.device))
                edits.append(cell.version)

        def capture(tensor: Tensor) -> Operand:
            cell, layout = cell_of(tensor), Layout.of(tensor)
            if cell in cells:
                return Operand(cells.index(cell), layout)
            contents = storage_of(tensor) if cell is None else cell.contents
            if not isinstance(contents, Version):
                contents, layout = snapshot(contents, layout)
                contents = constant(contents)
            reads.append(contents)
            return Operand(len(self.written) + len(reads) - 1, layout)

        if traits.reads_only_layout:
            layout = Layout.of(args[0])
            self.written.append(Written(None, layout.end, device_of(args[0])))
            args = (Operand(len(cells), layout), *args[1:])
        self.arguments: tuple[Any, Kwargs] = substitute(Tensor, capture, (args, kwargs))
        super().__init__(edits, reads)
        self.op = op
        self.settings = None if traits.overwrites else Settings.current()
        # For a draw of unpredictable length, a copy of its generator from before it.
        self.generator: torch.Generator | None = None
        self.results: list[Layout] = []

    def invoke(
        self,
        edits: list[UntypedStorage],
        reads: list[UntypedStorage],
        generator: torch.Generator | None,
    ) -> tuple[list[UntypedStorage], Any, list[Tensor]]:
        """Returns the written storages, what the op returned, and the tensors that it was given."""
        written = [
            allocate(nbytes, device) if edit is None else edits[edit]
            for edit, nbytes, device in self.written
        ]
        slots = written + reads
        args, kwargs = substitute(
            Operand, lambda it: it.layout.over(slots[it.slot]), self.arguments
        )
        if generator is not None:
            kwargs["generator"] = generator
        callers = Settings.current()
        try:
            (self.settings or callers).restore()
            return written, self.op(*args, **kwargs), list(tensors_in((args, kwargs)))
        finally:
            callers.restore()

    def run(
        self, edits: list[UntypedStorage], reads: list[UntypedStorage], wanted: Sequence[int]
    ) -> Outputs:
        generator = copy_generator(self.generator) if self.generator else None
        try:
            written, returned, given = self.invoke(edits, reads, generator)
        except (RuntimeError, IndexError) as error:
            raise type(error)(
                f"{self.op}, deferred by init_meta_context, failed: {error}"
            ) from error
        outputs = dict(enumerate(written))
        taken = written + reads
        fresh = new_tensors(returned, given)
        for output, (tensor, layout) in enumerate(
            zip(fresh, self.results, strict=True), len(written)
        ):
            if output in wanted:
                if not layout.reads_like(Layout.of(tensor)):
                    raise UnavailableError(
                        f"init_meta_context: {self.op} was expected to give {layout}, not "
                        f"{Layout.of(tensor)}. Compute this value outside the context."
                    )
                outputs[output] = unshared(storage_of(tensor), taken)
        return outputs


def _is_replaced(cell: Cell, args: tuple[Any, ...]) -> bool:
    reads_itself = any(cell_of(tensor) is cell for tensor in tensors_in(args[1:]))
    return not reads_itself and Layout.of(args[0]).covers(cell.nbytes)


def new_tensors(returned: Any, given: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors_in(returned) if not any(tensor is it for it in given)]


def unshared(storage: UntypedStorage, taken: list[UntypedStorage]) -> UntypedStorage:
    """A few kernels return an input's memory, or one tensor twice, without saying so."""
    if any(storage is other for other in taken):
        storage = storage.clone()
    taken.append(storage)
    return storage


def record_results(
    call: Call,
    request: Request,
    returned: Any,
    given: list[Tensor],
    wrap: Wrap,
    versions: list[Version] | None = None,
) -> Any:
    """Turns what a run returned into deferred tensors, and updates the written cells.

    A real run gives the ``versions`` of its outputs, and a run on meta tensors gives none.
    """
    _, args, kwargs, cells, device = request

    def version(output: int) -> Version:
        return versions[output] if versions else Version(call, output)

    originals = dict(zip(map(id, given), tensors_in((args, kwargs)), strict=True))
    for output, cell in enumerate(cells):
        cell.contents = version(output)
    for value in given if cells else ():
        if cell_of(originals[id(value)]) in cells:
            adopt_layout(originals[id(value)], value)

    def defer(value: Tensor) -> Tensor:
        if id(value) in originals:
            return originals[id(value)]
        layout, output = Layout.of(value), len(call.written) + len(call.results)
        call.results.append(layout)
        memory = (storage_of(value).nbytes(), value.device) if versions else (layout.end, device)
        return wrap(placeholder(version(output), layout, *memory))

    return substitute(Tensor, defer, returned)
