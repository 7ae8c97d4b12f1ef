"""init_on_device_and_dtype: places each parameter and buffer as a module registers it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.utils.weak import WeakIdKeyDictionary

from ._internals import APPLY, parameters_of
from ._invariant import DTypeInvariantTensor
from ._late_writes import LateWrites, source_of
from ._module_guard import ModuleGuard, all_guarded_tensors, guard_of, install_guard
from ._parallel_parameter import ParallelParameter
from ._subclass import restore_class


@contextmanager
def init_on_device_and_dtype(
    device: torch.device | str | int = "cpu", dtype: torch.dtype = torch.float32
) -> Iterator[None]:
    """Puts new parameters and buffers on ``device``, floating ones in ``dtype``, in this thread.

    Invariant and guarded tensors move and keep their dtype, and modules that hold them are guarded.
    Integer and complex tensors keep theirs, ties are kept, and meta tensors stay meta. ``device``
    is also the default for new tensors; the default dtype is left alone, so constants are computed
    in full precision. The innermost context wins.
    """
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"init_on_device_and_dtype: dtype must be a torch.dtype, not {dtype!r}.")
    if not dtype.is_floating_point:
        raise ValueError(f"init_on_device_and_dtype: dtype must be floating, not {dtype}.")
    placement = _Placement(torch.device(device), dtype)
    outer, _thread.placement = _thread.placement, placement
    try:
        with _shared_hooks.installed(), placement.device:
            yield
    finally:
        _thread.placement = outer
    placement.late_writes.settle()


@contextmanager
def ignore_init_on_device_and_dtype() -> Iterator[None]:
    """Inside, parameters and buffers are registered as they are, in this thread."""
    outer, _thread.placement = _thread.placement, None
    try:
        yield
    finally:
        _thread.placement = outer


class _Placement:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self._dtype = device, dtype
        self.late_writes = LateWrites()
        # The next two tables hold the tensors whose ids are their keys, so that no id is reused.
        self._guarded_elsewhere = {id(tensor): tensor for tensor in all_guarded_tensors()}
        self._new_parameters: dict[int, tuple[Tensor, Tensor]] = {}
        self._copied_buffers = {keep_dtype: WeakIdKeyDictionary() for keep_dtype in (False, True)}
        self._parents: dict[int, list[weakref.ref[nn.Module]]] = {}

    def _guard(self, module: nn.Module) -> ModuleGuard:
        """Guards the module's ancestors too: only they can keep a tie between two modules."""
        installed = install_guard(module)
        for reference in self._parents.pop(id(module), []):
            if (parent := reference()) is not None:
                self._guard(parent)
        return installed

    def note_parent(self, parent: nn.Module, name: str, child: nn.Module) -> None:
        if guard_of(child):
            self._guard(parent)
        else:
            self._parents.setdefault(id(child), []).append(weakref.ref(parent))

    def _keeps_dtype(self, module: nn.Module, name: str, tensor: Tensor) -> bool:
        if isinstance(tensor, DTypeInvariantTensor) or id(tensor) in self._guarded_elsewhere:
            self._guard(module).dtypes[name] = tensor.dtype
        found = guard_of(module)
        return not tensor.is_floating_point() or (found is not None and name in found.dtypes)

    def _convert(self, tensor: Tensor, keep_dtype: bool) -> Tensor:
        options: dict[str, Any] = {} if keep_dtype else {"dtype": self._dtype}
        return tensor.to(device=None if tensor.is_meta else self.device, **options)

    def place_parameter(self, module: nn.Module, name: str, parameter: Tensor) -> Tensor:
        if isinstance(parameter, ParallelParameter):
            self._guard(module)
        keep_dtype = self._keeps_dtype(module, name, parameter)
        if id(parameter) in self._new_parameters:
            return self._new_parameters[id(parameter)][1]
        with torch.no_grad():
            converted = self._convert(parameter, keep_dtype)
        if converted is parameter:
            return parameter
        # Converting through a module lets torch change it in place where it can, which keeps ties.
        holder = nn.Module()
        parameters_of(holder)[name] = parameter
        kind, attributes, source = type(parameter), dict(vars(parameter)), source_of(parameter)
        getattr(holder, APPLY)(
            lambda t: converted if t is parameter else self._convert(t, keep_dtype)
        )
        placed = holder.get_parameter(name)
        restore_class(placed, kind, attributes)
        if placed is not parameter:
            self._new_parameters[id(parameter)] = parameter, placed
        self.late_writes.watch(f"{type(module).__name__}.{name}", source, placed)
        return placed

    def place_buffer(self, module: nn.Module, name: str, buffer: Tensor) -> Tensor:
        keep_dtype = self._keeps_dtype(module, name, buffer)
        copies = self._copied_buffers[keep_dtype]
        placed: Tensor | None = copies.get(buffer)
        if placed is None:
            # A copy, since the caller may go on to use its own tensor at full precision.
            placed = self._convert(buffer, keep_dtype)
            if placed is not buffer:
                copies[buffer] = placed
                self.late_writes.watch(f"{type(module).__name__}.{name}", source_of(buffer), placed)
        return placed


class _ThreadState(threading.local):
    placement: _Placement | None = None


_thread = _ThreadState()


def _hook(method: Callable[..., Any]) -> Callable[..., Any]:
    """A registration hook that calls a method of this thread's placement, if it has one."""

    def hook(module: nn.Module, name: str, value: object) -> Any:
        placement = _thread.placement
        return method(placement, module, name, value) if placement and value is not None else None

    return hook


class _SharedHooks:
    """torch's registration hooks are process-wide, so all open contexts share one set."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._handles = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                for register, method in (
                    (hooks.register_module_parameter_registration_hook, _Placement.place_parameter),
                    (hooks.register_module_buffer_registration_hook, _Placement.place_buffer),
                    (hooks.register_module_module_registration_hook, _Placement.note_parent),
                ):
                    self._handles.enter_context(register(_hook(method)))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._handles.close()


_shared_hooks = _SharedHooks()
