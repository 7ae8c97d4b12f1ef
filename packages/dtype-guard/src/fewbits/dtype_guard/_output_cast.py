"""OutputCast, the forward hooks with which a guarded module answers in its input's dtype."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor, nn

from ._conversion import Conversion
from ._internals import (
    FORWARD_HOOKS,
    FORWARD_PRE_HOOKS,
    HOOK_KEY,
    tree_leaves,
    tree_map,
)
from ._subclass import check_version

STATE_VERSION = 1
_ATTRIBUTE = "_dtype_guard_output_cast"


class _Call(threading.local):
    dtype: torch.dtype | None = None  # of this thread's latest input, if it was not the model's


class OutputCast:
    """Pickled models name this class, its module, ``before_forward`` and ``after_forward``."""

    def __init__(self, own_dtype: torch.dtype | None, model_dtype: torch.dtype | None) -> None:
        # What the inputs are cast to, for a module that would refuse any other dtype.
        self.own_dtype = own_dtype
        # The dtype that the module would have without its guard. An embedding answers in it.
        self.model_dtype = model_dtype
        self._call = _Call()

    def __getstate__(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "dtypes": (self.own_dtype, self.model_dtype)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state.get("version"), STATE_VERSION, "guarded module")
        match state.get("dtypes"):
            case (torch.dtype() | None) as own, (torch.dtype() | None) as model:
                OutputCast.__init__(self, own, model)
            case _:
                raise ValueError("This file is damaged: it does not describe a guarded module.")

    def install(self, module: nn.Module) -> None:
        vars(module)[_ATTRIBUTE] = self
        for tables, hook in (
            (FORWARD_PRE_HOOKS, self.before_forward),
            (FORWARD_HOOKS, self.after_forward),
        ):
            hooks, takes_kwargs = (getattr(module, table) for table in tables)
            hooks[HOOK_KEY], takes_kwargs[HOOK_KEY] = hook, True

    def follow(self, convert: Conversion) -> None:
        if self.model_dtype is not None:
            self.model_dtype = convert(torch.empty(0, dtype=self.model_dtype)).dtype

    def before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.own_dtype is None:
            return None
        found = _first_dtype(args, kwargs)
        unusual = None if found == self.model_dtype else found
        if self._call.dtype != unusual:  # a compiled graph then has no side effect
            self._call.dtype = unusual
        return _cast((args, kwargs), self.own_dtype)

    def after_forward(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if self.own_dtype is None:
            dtype = _first_dtype(args, kwargs)
        else:
            dtype = self.model_dtype if self._call.dtype is None else self._call.dtype
        return None if dtype is None else _cast(output, dtype)


def output_cast_of(module: nn.Module) -> OutputCast | None:
    found: OutputCast | None = vars(module).get(_ATTRIBUTE)
    return found


def _is_floating(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _first_dtype(args: Any, kwargs: Any) -> torch.dtype | None:
    inputs = args[:1] if args and _is_floating(args[0]) else tree_leaves((args, kwargs))
    dtypes = [value.dtype for value in inputs if _is_floating(value)]
    return dtypes[0] if dtypes else None


def _cast(values: Any, dtype: torch.dtype) -> Any:
    """Containers are rebuilt only if they must be, since a module may fill one that it is given."""

    def is_done(part: Any) -> bool:
        return all(it.dtype == dtype for it in tree_leaves(part) if _is_floating(it))

    def cast(part: Any) -> Any:
        return Tensor.to(part, dtype) if _is_floating(part) else part  # an invariant one too

    return cast(values) if isinstance(values, Tensor) else tree_map(cast, values, is_leaf=is_done)
