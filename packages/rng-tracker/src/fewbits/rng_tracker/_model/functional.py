"""Keys the calls that modules make to torch's dropout and attention functions.

Hooks keep a function mode active while any keyed module runs in training mode. A call belongs to
the innermost module on the call stack, so the mode has no state that an interrupt could spoil.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _internals
from .attention import keyed_attention
from .inspection import piece_of_heads
from .regions import recompute_as_part_of, running_modules
from .sites import Site

_SITE = "_fewbits_dropout_site"


class FunctionalSite(Site):
    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_unexamined": None}


def may_call_dropout(module: nn.Module) -> bool:
    """Not torch's containers and other layers, whose code is known."""
    if isinstance(module, nn.MultiheadAttention | nn.Dropout):
        return True
    return any(not base.__module__.startswith("torch.") for base in type(module).__mro__[:-1])


def set_site(module: nn.Module, site: FunctionalSite | None) -> None:
    if _SITE not in vars(module):
        if site is None:
            return
        module.register_forward_pre_hook(_before_forward)
        module.register_forward_hook(_after_forward, prepend=True, always_call=True)
    vars(module)[_SITE] = site


def _eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


# Pickled models name these two hooks.
def _before_forward(module: nn.Module, *_: object) -> None:
    if module.training:
        _eagerly(_enter_mode)(module)


def _after_forward(module: nn.Module, *_: object) -> None:
    if module.training:
        _eagerly(_leave_mode)(module)


def _enter_mode(module: nn.Module) -> None:
    if not any(isinstance(mode, _Mode) for mode in _internals.function_modes()):
        _Mode(module).__enter__()  # type: ignore[no-untyped-call]


def _leave_mode(module: nn.Module) -> None:
    for mode in _internals.function_modes()[-1:]:
        is_ours = isinstance(mode, _Mode) and mode.entered_by == id(module)
        if is_ours and sum(each is module for each in running_modules()) == 1:
            mode.__exit__(None, None, None)


def _in_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with _Mode(None):
            return function(*args)

    return call


class _Call:
    """One module's versions of torch's functions. Each answers None if nothing is to be dropped."""

    def __init__(self, module: nn.Module, site: Site) -> None:
        self.module, self.site = module, site

    def _prepare(self, x: Tensor) -> int | None:
        """Returns which piece of the heads this rank has, if that can be told."""
        if not recompute_as_part_of(self.module, _in_mode):
            raise RuntimeError(
                f"The keyed dropout {self.site.key_name!r} was called inside an autograd.Function, "
                "whose backward pass could not repeat its mask. Call a module there, or use "
                "torch.utils.checkpoint."
            )
        return piece_of_heads(self.module, x.shape[1]) if x.ndim == 4 else None

    def dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor | None:
        if not training or p == 0:
            return None
        output = self.site.drop(input, p, self.site.batch_dim, self._prepare(input))
        return input.copy_(output) if inplace else output

    def operator(self, input: Tensor, p: float, train: bool, inplace: bool = False) -> Any:
        return self.dropout(input, p, train, inplace)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        if dropout_p == 0:
            return None
        options = attn_mask, dropout_p, is_causal, scale, enable_gqa
        return keyed_attention(self.site, self._prepare(query), query, key, value, *options)

    def multi_head_attention(self, *args: Any, **kwargs: Any) -> Any:
        heads, rate = args[4], args[10]  # torch hands a mode these by position.
        if rate == 0 or not kwargs["training"]:
            return None

        def dropout(weights: Tensor, p: float) -> Tensor:
            self._prepare(weights)
            return self.site.drop(weights.unflatten(0, (-1, heads)), p, 0).flatten(0, 1)

        return _internals.multi_head_attention_with(
            dropout=dropout,
            scaled_dot_product_attention=self.attention,
            has_torch_function=lambda tensors: False,
        )(*args, **kwargs)


_KEYED: dict[Any, Callable[..., Any]] = {
    F.dropout: _Call.dropout,
    torch.dropout: _Call.operator,
    torch.dropout_: functools.partial(_Call.operator, inplace=True),
    F.scaled_dot_product_attention: _Call.attention,
    F.multi_head_attention_forward: _Call.multi_head_attention,
}


def _call_keyed(function: Any, args: Any, kwargs: Any) -> Any:
    module, result = next(running_modules(), None), None
    if module is not None and module.training and (site := vars(module).get(_SITE)):
        result = _KEYED[function](_Call(module, site), *args, **kwargs)
    return function(*args, **kwargs) if result is None else result


class _Mode(TorchFunctionMode):
    def __init__(self, entered_by: nn.Module | None) -> None:
        super().__init__()
        self.entered_by = id(entered_by)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _KEYED:
            return _eagerly(_call_keyed)(func, args, kwargs or {})
        return func(*args, **kwargs or {})
