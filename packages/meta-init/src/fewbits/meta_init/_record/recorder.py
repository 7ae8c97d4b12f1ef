"""Decides for each op whether to record it, to run it once and record it, or only to run it."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from .._graph.memory import META, Layout, device_of, storage_of
from .._graph.placeholders import Wrap, cell_of, placeholder, placeholder_for, value_of
from .._graph.replay import RecentValues, Replay
from .._graph.steps import FunctionStep, UnavailableError, Unwritten, Version, constant, zeros
from .._internals import BareKernels, Op, is_zero_tensor
from .._rng import reservations
from .aliasing import adopt_layout, change_layout, lift_fresh, make_view, set_storage
from .bounds import ALL_FALSE, is_all_false
from .call import Call, Request, new_tensors, record_results, unshared
from .callers import is_importing
from .fill import record_fill
from .meta_kernels import SEPARATE_DRAWS, is_predictable, on_meta, predict, result_device
from .operators import Kwargs, aten, substitute, tensors_in, traits_of

# A result this small costs less to keep than the steps behind it cost to run again.
_KEPT_BYTES = 1024


class Recorder:
    """All methods but ``settle`` expect to run inside ``BareKernels``."""

    def __init__(self, wrap: Wrap, *, in_context: bool) -> None:
        self._wrap, self._in_context = wrap, in_context
        self._reserver = reservations.RngReserver()
        self.recent = RecentValues()

    def settle(self) -> None:
        """Puts every generator in the state in which an eager build would have left it."""
        self.recent.clear()
        with BareKernels():
            self._reserver.settle()
            if self._in_context:
                self._reserver.settle_saved_states()

    def record(self, op: Op, args: Any, kwargs: Kwargs, tensors: list[Tensor]) -> Any:
        traits = traits_of(op)
        if traits.is_random and record_fill(self._reserver, op, args, kwargs):
            return args[0]
        deferred = [tensor for tensor in tensors if cell_of(tensor) is not None]
        if not deferred and not traits.written and is_importing():
            return self._run(op, args, kwargs, keep_real=True)
        if op is aten.lift_fresh.default:
            return lift_fresh(args[0], self._wrap)
        if op.overloadpacket is aten.set_:
            return set_storage(op, args, kwargs, self.recent)
        if traits.is_view or traits.changes_layout:
            if not tensors or cell_of(tensors[0]) is None:
                return op(*args, **kwargs)
            if traits.is_view:
                return make_view(op, args, kwargs, self._wrap)
            return change_layout(op, args, kwargs)

        written = traits.written_tensors(args, kwargs)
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
        cells: list[Any] = list(dict.fromkeys(map(cell_of, written)))  # None for real memory
        request = Request(op, args, kwargs, cells, device)
        if not self._can_defer(request, tensors, deferred):
            keep_real = not (deferred and self._in_context)
            return self._run(op, args, kwargs, keep_real=keep_real)
        if op in SEPARATE_DRAWS:
            return self._defer_as_fill(request)
        return self._defer_draw(request) if traits.is_random else self._defer(request)

    def _can_defer(self, request: Request, tensors: list[Tensor], deferred: list[Tensor]) -> bool:
        op, _, kwargs, cells, _ = request
        traits = traits_of(op)
        if not traits.is_pure or any(cell is None or cell.is_resident for cell in cells):
            return False
        if kwargs.get("layout") not in (None, torch.strided):
            return False
        if traits.reads_only_layout and len(tensors) == 1 and _is_meta(tensors[0]):
            return True  # to_empty() on a module that was built on the real meta device
        if not all(_is_dense(tensor) and not _is_meta(tensor) for tensor in tensors):
            return False
        # What is computed from real tensors stays real. Outside a context, one of them is enough.
        if self._in_context or cells:
            return bool(deferred) or not tensors
        return len(deferred) == len(tensors)

    def _defer(self, request: Request) -> Any:
        op, args, kwargs, _, device = request
        traits = traits_of(op)
        if not is_predictable(op, args):
            # What depends on an unavailable value is unavailable too, and needs only a shape.
            with contextlib.suppress(UnavailableError):
                return self._run_and_record(request)
        try:
            returned, given = predict(op, args, kwargs)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            # Either the meta kernel falls short, or the real one raises the same error.
            return self._run_and_record(request)
        if traits.allocates or is_all_false(op, args):
            nbytes = storage_of(returned).nbytes()
            version = zeros(nbytes, device, Unwritten if traits.allocates else FunctionStep)
            version.step.bounds = None if traits.allocates else ALL_FALSE
            return self._wrap(placeholder(version, Layout.of(returned), nbytes, device))
        return record_results(Call(request), request, returned, given, self._wrap)

    def _defer_as_fill(self, request: Request) -> Any:
        op, args, kwargs, _, _ = request
        allocation, fill, count = SEPARATE_DRAWS[op]
        options = dict(kwargs)
        generator = options.pop("generator", None)
        tensor = self.record(allocation, args[count:], options, list(tensors_in(args)))
        return self.record(fill, (tensor, *args[:count]), {"generator": generator}, [tensor])

    def _defer_draw(self, request: Request) -> Any:
        op, args, kwargs, _, device = request
        generator = kwargs.get("generator") or reservations.default_generator(device)
        if generator is None or not traits_of(op).takes_generator:
            return self._run(op, args, kwargs, keep_real=False)
        kwargs = {name: value for name, value in kwargs.items() if name != "generator"}
        return self._run_and_record(request._replace(kwargs=kwargs), generator)

    def _run_and_record(self, request: Request, generator: torch.Generator | None = None) -> Any:
        """For an op that must run to reveal its strides, its Python result or how much it draws."""
        call = Call(request)
        if generator is not None:
            reservations.settle(generator)
            call.generator = reservations.copy_generator(generator)
        edits, reads = Replay(call.edits + call.reads, self.recent).inputs(call)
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
                self.recent.offer(versions[output], storage)
        return record_results(call, request, returned, given, self._wrap, versions)

    def _run(self, op: Op, args: Any, kwargs: Kwargs, *, keep_real: bool) -> Any:
        """Runs an op as an eager build would. Whatever it writes to becomes resident."""
        traits = traits_of(op)
        if traits.is_random or not traits.is_pure:
            for generator in torch.default_generator, *args, *kwargs.values():
                if isinstance(generator, torch.Generator):
                    reservations.settle(generator)
        written = traits.written_tensors(args, kwargs)
        for tensor in written:
            value_of(tensor, self.recent, shared=True)
        originals: dict[int, tuple[Tensor, Tensor]] = {}

        def unwrap(tensor: Tensor) -> Tensor:
            value = value_of(tensor, self.recent, shared=not traits.is_pure)
            originals[id(value)] = value, tensor
            return value

        def defer(value: Tensor) -> Tensor:
            if id(value) in originals:
                return originals[id(value)][1]
            if keep_real or not _is_dense(value) or _is_meta(value):
                return value
            return self._wrap(placeholder_for(value, shared=not traits.is_pure))

        real_args, real_kwargs = substitute(Tensor, unwrap, (args, kwargs))
        returned = op(*real_args, **real_kwargs)
        for value, tensor in originals.values():
            if value is not tensor and any(tensor is it for it in written):
                adopt_layout(tensor, value)
        return substitute(Tensor, defer, returned)


def _is_meta(tensor: Tensor) -> bool:
    return device_of(tensor) == META


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (
        tensor.is_quantized or tensor.is_nested or is_zero_tensor(tensor)
    )


def _meta_if_deferred(tensor: Tensor) -> Tensor:
    return tensor if cell_of(tensor) is None else on_meta(tensor)
