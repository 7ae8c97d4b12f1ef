"""Decides for each op whether to record it, to run it once and record it, or only to run it."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._graph.memory import META, BareKernels, Layout, device_of, snapshot, storage_of
from .._graph.replay import RecentValues, Replay
from .._graph.steps import Cell, RefusedError, Version, constant, unwritten, zeros
from .._rng import reservations as randomness
from .._tensor.base import cell_of, defer, defer_value, resident
from .aliasing import ALIASING_OPS, adopt_layout, change_layout, make_view
from .bounds import ALL_FALSE, is_all_false
from .call import Call, new_tensors, publish, unshared
from .callers import is_importing
from .fill import record_fill
from .meta_kernels import SEPARATE_DRAWS, is_predictable, on_meta, predict, result_device
from .operators import Facts, Kwargs, Op, facts_of, substitute, written_tensors

# A result this small costs less to keep than the steps behind it cost to run again.
_KEPT_BYTES = 1024


class _Request(NamedTuple):
    """An op whose writes, if any, all go to cells that are not resident."""

    op: Op
    args: Any
    kwargs: Kwargs
    cells: list[Cell]
    device: torch.device


class Recorder:
    """All methods but ``settle`` expect to run inside ``BareKernels``."""

    def __init__(self, *, in_context: bool) -> None:
        self._in_context = in_context
        self._ledger = randomness.Ledger()
        self._recent = RecentValues()

    def settle(self) -> None:
        self._recent.clear()
        with BareKernels():
            self._ledger.settle()
            if self._in_context:
                self._ledger.settle_saved_states()

    def value(self, tensor: Tensor) -> Tensor:
        cell = cell_of(tensor)
        if cell is None:
            return tensor
        contents, layout = cell.contents, Layout.of(tensor)
        if isinstance(contents, Version):
            contents, layout = snapshot(Replay([contents], self._recent).read(contents), layout)
        return layout.over(contents)

    def shared_value(self, tensor: Tensor) -> Tensor:
        cell = cell_of(tensor)
        if cell is not None and isinstance(cell.contents, Version):
            cell.contents = Replay([cell.contents], self._recent).take(cell.contents)
        return self.value(tensor)

    def record(self, op: Op, args: Any, kwargs: Kwargs, tensors: list[Tensor]) -> Any:
        facts = facts_of(op)
        if facts.is_random and record_fill(self._ledger, op, args, kwargs):
            return args[0]
        deferred = [tensor for tensor in tensors if cell_of(tensor) is not None]
        if not deferred and not facts.written and is_importing():
            return self._run(op, args, kwargs, keep_real=True)
        if op in ALIASING_OPS:
            return ALIASING_OPS[op](self.shared_value, *args, **kwargs)
        if facts.is_view or facts.changes_layout:
            if not tensors or cell_of(tensors[0]) is None:
                return op(*args, **kwargs)
            return (make_view if facts.is_view else change_layout)(op, args, kwargs)

        written = written_tensors(facts, args, kwargs)
        device = result_device(kwargs, written or tensors)
        if any(map(cell_of, written)) and any(map(_is_meta, tensors)):
            raise RuntimeError(
                f"init_meta_context: {op} would write a plain meta tensor, which has no values, "
                "into a deferred one. Make it without device='meta' or device=weight.device."
            )
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": device}  # the current GPU may be another one later
        if device == META:
            args, kwargs = substitute(Tensor, _meta_if_deferred, (args, kwargs))
            return op(*args, **kwargs)
        cells = list(dict.fromkeys(map(cell_of, written)))
        if not self._can_defer(facts, kwargs, tensors, deferred, cells):
            keep_real = not (deferred and self._in_context)
            return self._run(op, args, kwargs, keep_real=keep_real)
        if op in SEPARATE_DRAWS:
            tensor, fill, parameters, generator = SEPARATE_DRAWS[op](self._make, args, kwargs)
            return self.record(fill, (tensor, *parameters), {"generator": generator}, [tensor])
        return self._defer(_Request(op, args, kwargs, [cell for cell in cells if cell], device))

    def _make(self, op: Op, *args: Any, **kwargs: Any) -> Any:
        return self.record(op, args, kwargs, [arg for arg in args if isinstance(arg, Tensor)])

    def _can_defer(
        self,
        facts: Facts,
        kwargs: Kwargs,
        tensors: list[Tensor],
        deferred: list[Tensor],
        cells: list[Cell | None],
    ) -> bool:
        if not facts.is_pure or any(cell is None or cell.is_resident for cell in cells):
            return False
        if kwargs.get("layout") not in (None, torch.strided):
            return False
        if facts.is_templated and len(tensors) == 1 and _is_meta(tensors[0]):
            return True  # to_empty() on a module that was built on the real meta device
        if not all(_is_dense(tensor) and not _is_meta(tensor) for tensor in tensors):
            return False
        # What is computed from real tensors stays real. Outside a context, one of them is enough.
        if self._in_context or cells:
            return bool(deferred) or not tensors
        return len(deferred) == len(tensors)

    def _defer(self, request: _Request) -> Any:
        op, args, kwargs, cells, device = request
        facts = facts_of(op)
        if facts.is_random:
            return self._defer_draw(request)
        if not is_predictable(op, args):
            # What follows from a refused value is refused too, and needs only a shape.
            with contextlib.suppress(RefusedError):
                return self._run_and_record(request)
        try:
            returned, given = predict(op, args, kwargs)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            # Either the meta kernel falls short, or the real one has the same complaint.
            return self._run_and_record(request)
        if facts.allocates or is_all_false(op, args):
            nbytes = storage_of(returned).nbytes()
            version = (unwritten if facts.allocates else zeros)(nbytes, device)
            version.step.bounds = None if facts.allocates else ALL_FALSE
            return defer(version, Layout.of(returned), nbytes, device)
        call = Call(op, args, kwargs, cells)
        return publish(call, (args, kwargs), cells, returned, given, device)

    def _defer_draw(self, request: _Request) -> Any:
        op, args, kwargs, _, device = request
        generator = kwargs.get("generator") or randomness.default_generator(device)
        if generator is None or not facts_of(op).takes_generator:
            return self._run(op, args, kwargs, keep_real=False)
        kwargs = {name: value for name, value in kwargs.items() if name != "generator"}
        return self._run_and_record(request._replace(kwargs=kwargs), generator)

    def _run_and_record(self, request: _Request, generator: torch.Generator | None = None) -> Any:
        """For an op of which only a real run tells the layout, the answer or the numbers drawn."""
        op, args, kwargs, cells, _ = request
        call = Call(op, args, kwargs, cells)
        if generator is not None:
            randomness.settle(generator)
            call.draw = randomness.SavedState(generator.device, generator.get_state())
        edits, reads = Replay(call.edits + call.reads, self._recent).inputs(call)
        storages, returned, given = call.invoke(edits, reads, generator)
        fresh = new_tensors(returned, given)
        if not all(map(_is_dense, fresh)):  # sparse or quantized, and so kept as they are
            return substitute(Tensor, Tensor.clone, returned)
        taken = storages + reads
        storages = storages + [unshared(storage_of(tensor), taken) for tensor in fresh]
        versions = [Version(call, output) for output in range(len(storages))]
        for output, storage in enumerate(storages):
            if storage.nbytes() <= _KEPT_BYTES:
                versions[output] = constant(storage)
            else:
                self._recent.offer(versions[output], storage)
        return publish(call, (args, kwargs), cells, returned, given, None, versions)

    def _run(self, op: Op, args: Any, kwargs: Kwargs, *, keep_real: bool) -> Any:
        """Runs an op as an eager build would. Whatever it writes to becomes resident."""
        facts = facts_of(op)
        if facts.is_random or not facts.is_pure:
            for generator in torch.default_generator, *args, *kwargs.values():
                if isinstance(generator, torch.Generator):
                    randomness.settle(generator)
        written = written_tensors(facts, args, kwargs)
        for tensor in written:
            self.shared_value(tensor)
        originals: dict[int, tuple[Tensor, Tensor]] = {}

        def unwrap(tensor: Tensor) -> Tensor:
            value = self.value(tensor) if facts.is_pure else self.shared_value(tensor)
            originals[id(value)] = value, tensor
            return value

        def wrap(value: Tensor) -> Tensor:
            if id(value) in originals:
                return originals[id(value)][1]
            if keep_real or not _is_dense(value) or _is_meta(value):
                return value
            return defer_value(value) if facts.is_pure else resident(value)

        real_args, real_kwargs = substitute(Tensor, unwrap, (args, kwargs))
        returned = op(*real_args, **real_kwargs)
        for value, tensor in originals.values():
            if value is not tensor and any(tensor is it for it in written):
                adopt_layout(tensor, value)
        return substitute(Tensor, wrap, returned)


def _is_meta(tensor: Tensor) -> bool:
    return device_of(tensor) == META


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (
        tensor.is_quantized or tensor.is_nested or tensor._is_zerotensor()
    )


def _meta_if_deferred(tensor: Tensor) -> Tensor:
    return tensor if cell_of(tensor) is None else on_meta(tensor)
