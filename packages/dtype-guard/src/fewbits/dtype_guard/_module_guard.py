"""ModuleGuard, which intercepts a module's casts, moves and ``load_state_dict``."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._conversion import Conversion, convert_keeping_dtype
from ._internals import APPLY, FORWARD_HOOKS, FORWARD_PRE_HOOKS, HOOK_KEY, LOAD_HOOKS, is_built
from ._invariant import DTypeInvariantTensor, castable
from ._output_cast import output_cast_of
from ._parallel_parameter import ParallelParameter
from ._slots import Slot, modules_of, own_slots, slots_behind
from ._snapshot import Snapshot, take_snapshots
from ._subclass import check_version

STATE_VERSION = 1
_ATTRIBUTE = "_dtype_guard"

_live_guards: weakref.WeakSet[ModuleGuard] = weakref.WeakSet()
_live_guards_lock = threading.Lock()


class ModuleGuard:
    """Protects every guarded tensor in and below its module.

    Pickled models name this class, its module, ``apply``, ``before_load`` and ``after_load``.
    """

    def __init__(
        self,
        module: nn.Module,
        dtypes: dict[str, torch.dtype | None],
        earlier_apply: Callable[..., Any] | None,
    ) -> None:
        # By dotted name, so that protection outlasts the tensor. None: the buffer was still unset.
        self.dtypes = dtypes
        self._earlier_apply = earlier_apply
        # Weak, so that dropping a model frees its memory at once.
        self.module = weakref.ref(module)
        self._loading: list[Snapshot] = []
        vars(module).update(
            {_ATTRIBUTE: self, APPLY: self.apply, "__fewbits__": {"guarded": dtypes}}
        )
        with _live_guards_lock:
            _live_guards.add(self)

    def __getstate__(self) -> dict[str, Any]:
        arguments = self._living_module(), self.dtypes, self._earlier_apply
        return {"version": STATE_VERSION, "arguments": arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state.get("version"), STATE_VERSION, "guarded module")
        match state.get("arguments"):
            case nn.Module() as module, dict(dtypes), earlier_apply if (
                (earlier_apply is None or callable(earlier_apply))
                and all(isinstance(name, str) for name in dtypes)
                and all(isinstance(dtype, torch.dtype | None) for dtype in dtypes.values())
            ):
                ModuleGuard.__init__(self, module, dtypes, earlier_apply)
            case _:
                raise ValueError("This file is damaged: it does not describe a guarded module.")

    def _living_module(self) -> nn.Module:
        module = self.module()
        if module is None:
            raise RuntimeError(
                "This module is a shallow copy of a guarded module that no longer exists. "
                "Call guard(module) on it, or copy with copy.deepcopy."
            )
        return module

    def apply(self, fn: Conversion, *args: Any, **kwargs: Any) -> Any:
        """Replaces ``nn.Module._apply``, through which every cast and move goes."""
        module = self._living_module()
        conversion = _GuardedConversion(module, fn)
        try:
            if self._earlier_apply is not None:
                result = self._earlier_apply(conversion, *args, **kwargs)
            else:
                result = getattr(type(module), APPLY)(module, conversion, *args, **kwargs)
        finally:
            for snapshot in conversion.snapshots:
                snapshot.restore(after_load=False)
        if output_cast := output_cast_of(module):
            output_cast.follow(fn)
        return result

    def before_load(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        module = self._living_module()
        self._loading = take_snapshots(module, guarded_slots(module))
        narrower = []
        for snapshot in self._loading:
            for key in (prefix + slot.name for slot in snapshot.slots):
                entry, dtype = state_dict.get(key), snapshot.guarded_dtype
                if isinstance(entry, Tensor) and dtype and _has_lower_precision(entry.dtype, dtype):
                    narrower.append(f"{key!r} ({entry.dtype}, guarded as {dtype})")
                    # torch passes a copy of the dict. Submodules now do not warn again.
                    state_dict[key] = castable(entry.detach()).to(dtype)
        if narrower:
            others = f" and {len(narrower) - 1} more" if len(narrower) > 1 else ""
            warnings.warn(
                f"load_state_dict: the checkpoint holds {narrower[0]}{others} in lower precision. "
                "The guarded dtype is kept, but the values are the checkpoint's rounded ones. "
                "To keep the model's values, drop those keys and pass strict=False.",
                stacklevel=2,
            )

    def after_load(self, *_: Any) -> None:
        snapshots, self._loading = self._loading, []
        for snapshot in snapshots:
            snapshot.restore(after_load=True)


class _GuardedConversion:
    """A conversion that leaves the dtype of guarded tensors, and of their gradients, alone."""

    def __init__(self, module: nn.Module, convert: Conversion) -> None:
        self._module, self._convert = module, convert
        self._guarded: dict[int, Tensor] | None = None
        self.snapshots: list[Snapshot] = []

    def __call__(self, tensor: Tensor) -> Tensor:
        # Not before the first call: FSDP2's _apply begins by exchanging the parameters.
        if self._guarded is None:
            self.snapshots = take_snapshots(self._module, guarded_slots(self._module))
            guarded = [snapshot.tensor for snapshot in self.snapshots if snapshot.guarded_dtype]
            guarded += [t.grad for t in guarded if t.is_leaf and t.grad is not None]
            self._guarded = {id(t): t for t in guarded}
        if id(tensor) in self._guarded:
            result = convert_keeping_dtype(self._convert, tensor)
        else:
            result = self._convert(tensor)
        # torch may pass the result to nn.Parameter, which refuses subclasses of itself.
        return result.detach() if isinstance(result, ParallelParameter) else result


def _has_lower_precision(dtype: torch.dtype, than: torch.dtype) -> bool:
    if not all(each.is_floating_point or each.is_complex for each in (dtype, than)):
        return False
    return dtype != than and torch.finfo(dtype).eps > torch.finfo(than).eps


def guard_of(module: nn.Module) -> ModuleGuard | None:
    found: ModuleGuard | None = vars(module).get(_ATTRIBUTE)
    return found


def install_guard(module: nn.Module) -> ModuleGuard:
    found = guard_of(module)
    if found is None:
        installed = ModuleGuard(module, {}, vars(module).get(APPLY))
    elif found.module() is module:
        return found
    else:  # A shallow copy, which shares its original's guard and tables of hooks.
        installed = ModuleGuard(module, dict(found.dtypes), None)
        for table in *LOAD_HOOKS, *FORWARD_PRE_HOOKS, *FORWARD_HOOKS:
            vars(module)[table] = vars(module)[table].copy()
    pre_hooks, post_hooks = (getattr(module, table) for table in LOAD_HOOKS)
    pre_hooks[HOOK_KEY], post_hooks[HOOK_KEY] = installed.before_load, installed.after_load
    return installed


def _own_guarded_slots(module: nn.Module, prefix: str = "") -> dict[Slot, torch.dtype | None]:
    slots: dict[Slot, torch.dtype | None] = {
        slot: tensor.dtype
        for slot in own_slots(module, prefix)
        if isinstance(tensor := slot.tensor, DTypeInvariantTensor)
    }
    if found := guard_of(module):
        for name, dtype in found.dtypes.items():
            slots |= dict.fromkeys(slots_behind(module, name, prefix), dtype)
    return slots


def guarded_slots(root: nn.Module) -> dict[Slot, torch.dtype | None]:
    """The slots that are guarded by name or hold an invariant tensor, with the dtypes to keep."""
    slots: dict[Slot, torch.dtype | None] = {}
    for prefix, module in modules_of(root):
        slots |= _own_guarded_slots(module, prefix)
    return slots


def all_guarded_tensors() -> list[Tensor]:
    """The guarded tensors of every model in this process."""
    with _live_guards_lock:
        guards = list(_live_guards)
    modules = [m for each in guards if (m := each.module()) is not None and is_built(m)]
    slots = [slot for module in modules for slot in _own_guarded_slots(module)]
    return [tensor for slot in slots if (tensor := slot.tensor) is not None]
