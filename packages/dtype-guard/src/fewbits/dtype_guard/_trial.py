"""Predicts dtype errors, by a forward pass through a copy of a module on the meta device."""

from __future__ import annotations

import copy
import inspect
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ._internals import GatheredDtypes, buffers_of, children_of, parameters_of, tree_leaves

Outcome = Literal["keeps", "promotes", "refuses", "unknown"]

# These refuse operands of different dtypes. The norms do so on every device but the CPU.
_MATMULS = {F.linear, F.bilinear, F.prelu, F.multi_head_attention_forward, torch.addmm, torch.bmm}
_MATMULS |= {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, torch.einsum}
_MATMULS |= {getattr(F, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)}
_NORMS = {F.layer_norm, F.group_norm}


class _RefusedError(Exception):
    pass


class _DtypeChecks(TorchFunctionMode):
    """Meta kernels check fewer dtypes than real ones, and shapes must not stop the trial first."""

    def __init__(self, is_on_cpu: bool) -> None:
        super().__init__()
        self._strict = _MATMULS if is_on_cpu else _MATMULS | _NORMS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.data_ptr:
            raise NotImplementedError("a custom kernel must not get a null pointer")
        if func is F.embedding:
            return args[1]
        if func in self._strict and len(_float_dtypes((args, kwargs))) > 1:
            raise _RefusedError
        return func(*args, **kwargs or {})


def _float_dtypes(values: Any) -> list[torch.dtype]:
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    return list(dict.fromkeys(it.dtype for it in tensors if it.is_floating_point()))


def _stand_in(value: Any, dtype: torch.dtype | None = None) -> Any:
    if isinstance(value, Tensor):
        dtype = dtype if dtype and value.is_floating_point() else value.dtype
        return torch.empty(value.shape, dtype=dtype, device="meta")
    return copy.copy(value) if isinstance(value, list | dict | set) else value


def _on_meta(module: nn.Module, gathered: GatheredDtypes) -> nn.Module:
    """A copy without values or hooks, so that a forward pass leaves no trace on the original."""
    twin = object.__new__(type(module))
    vars(twin).update({k: _stand_in(v) for k, v in vars(module).items() if k != "forward"})
    vars(twin).update(vars(nn.Module()), training=False)
    for table_of in parameters_of, buffers_of:
        for name, tensor in table_of(module).items():
            table_of(twin)[name] = _stand_in(tensor, gathered.get((id(module), name)))
    for name, child in children_of(module).items():
        children_of(twin)[name] = None if child is None else _on_meta(child, gathered)
    return twin


def trial(
    module: nn.Module, tensor: Tensor, dtype: torch.dtype, gathered: GatheredDtypes
) -> Outcome:
    """What a module does with inputs of ``dtype`` that are as wide as the guarded ``tensor``."""
    try:
        forward = _on_meta(module, gathered).forward
        parameters = inspect.signature(forward).parameters.values()
        count = sum(it.default is it.empty and it.kind < it.VAR_POSITIONAL for it in parameters)
        width = tensor.shape[-1] if tensor.ndim else 1
        inputs = torch.empty(2, width, width, dtype=dtype, device="meta")
        with torch.no_grad(), _DtypeChecks(tensor.device.type in ("cpu", "meta")):
            answers = _float_dtypes(forward(*[inputs] * max(count, 1)))
    except _RefusedError:
        return "refuses"
    except Exception:  # It needs other inputs than these.
        return "unknown"
    return "promotes" if answers[:1] == [tensor.dtype] else "keeps"
