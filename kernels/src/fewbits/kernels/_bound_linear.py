"""packed_linear with everything about the weight worked out ahead."""

from __future__ import annotations

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad, profiler

from . import _cpu, _native_library
from ._backends import forced_backend
from ._descriptor import DTYPE_IDS, describe_scheme
from ._packed import PackedMatrix

_PLAIN = (Tensor, torch.nn.Parameter)
_dtype_id = DTYPE_IDS.get


class BoundLinear:
    """A shortcut for ``packed_linear`` in eager inference on a CPU, where it gives the same bits.

    Between a model's layers the caches are cold, and the dispatcher and the checks on the weight
    then cost more than a small product. A call returns None unless it is a valid one in which
    autograd, autocast, tracers, transforms, dispatch modes and the profiler have no part. The
    weight's tensors may change in value but not in size.
    """

    __slots__ = ("_call", "_weight")

    def __init__(self, weight: PackedMatrix) -> None:
        weight.validate()
        self._weight, self._call = weight, None
        parts = [part for part in weight[2:] if isinstance(part, Tensor)]
        if all(type(p) is Tensor and p.is_cpu and p.is_contiguous() and p.numel() for p in parts):
            library = _native_library.load()
            if not isinstance(library, str):
                scheme = describe_scheme(weight.scheme._spec)
                self._call = library.module.run, int(library.isa), scheme, weight.rows

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if (
            self._call is None
            or type(x) is not Tensor
            or _len_torch_dispatch_stack()
            or _are_functorch_transforms_active()
            or forward_ad._current_level >= 0
            or _is_tracing()
            or _is_any_autocast_enabled()
            or profiler._is_profiler_enabled
            or forced_backend.get() not in (None, "cpu")
        ):
            return None
        run, isa, scheme, rows = self._call
        _, cols, codes, scales, global_scale = self._weight
        dtype, bias_dtype, bias_address = _usable_dtype(x), 0, 0
        if dtype is None:
            return None
        shape, size = x.shape, x.numel()
        if not (size and shape and shape[-1] == cols):
            return None
        if bias is not None:
            bias_id = _usable_dtype(bias) if type(bias) in _PLAIN else None
            if bias_id is None or bias.shape != (rows,):
                return None
            bias_dtype, bias_address = bias_id, bias.data_ptr()
        out = x.new_empty(*shape[:-1], rows)
        # fmt: off
        run(
            _cpu.LINEAR, isa, get_num_threads(), scheme, dtype, bias_dtype, rows, cols,
            size // cols, x.data_ptr(), out.data_ptr(), codes.data_ptr(), scales.data_ptr(),
            0 if global_scale is None else global_scale.data_ptr(), bias_address, 0,
        )
        # fmt: on
        return out


def _usable_dtype(tensor: Tensor) -> int | None:
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_neg() or not tensor.data_ptr():
        return None
    if is_grad_enabled() and tensor.requires_grad:
        return None
    return _dtype_id(tensor.dtype)
