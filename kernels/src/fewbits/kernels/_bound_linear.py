"""packed_linear with everything about the weight worked out ahead."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad, profiler

from . import _cpu, _cuda, _native_library
from ._backends import forced_backend
from ._cuda import driver
from ._descriptor import DTYPE_IDS, describe_scheme
from ._packed import PackedMatrix

_PLAIN = (Tensor, torch.nn.Parameter)
_dtype_id = DTYPE_IDS.get


class BoundLinear:
    """A shortcut for ``packed_linear`` in eager inference, where it gives the same bits.

    Between a model's layers the caches are cold, and the dispatcher and the checks on the weight
    then cost more than a small product. A call returns None unless it is a valid one in which
    autograd, autocast, tracers, transforms, dispatch modes and the profiler have no part. The
    weight's tensors may change in value but not in size.
    """

    __slots__ = ("_call", "_gpu", "_weight")

    def __init__(self, weight: PackedMatrix) -> None:
        weight.validate()
        self._weight, self._call, self._gpu = weight, None, None
        parts = [part for part in weight[2:] if isinstance(part, Tensor)]
        if not all(type(p) is Tensor and p.is_contiguous() and p.numel() for p in parts):
            return
        if weight.codes.is_cuda and driver.obstacle(weight.codes.device) is None:
            self._gpu = weight.codes.device
        elif weight.codes.is_cpu:
            library = _native_library.load()
            if not isinstance(library, str):
                scheme = describe_scheme(weight.scheme._spec)
                self._call = library.module.run, int(library.isa), scheme, weight.rows

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if (
            type(x) is not Tensor
            or _len_torch_dispatch_stack()
            or _are_functorch_transforms_active()
            or forward_ad._current_level >= 0
            or _is_tracing()
            or _is_any_autocast_enabled()
            or profiler._is_profiler_enabled
        ):
            return None
        if self._gpu is not None:
            return self._on_gpu(x, bias)
        if self._call is None or forced_backend.get() not in (None, "cpu"):
            return None
        run, isa, scheme, rows = self._call
        _, cols, codes, scales, global_scale = self._weight
        dtype, bias_dtype, bias_address = _dtype_of(x) if x.is_cpu else None, 0, 0
        if dtype is None:
            return None
        shape, size = x.shape, x.numel()
        if not (size and shape and shape[-1] == cols):
            return None
        if bias is not None:
            bias_id = _dtype_of(bias) if type(bias) in _PLAIN and bias.is_cpu else None
            if bias_id is None or bias.shape != (rows,):
                return None
            bias_dtype, bias_address = bias_id, bias.data_ptr()
        out = x.new_empty(*shape[:-1], rows)
        # fmt: off
        run(
            _cpu.LINEAR, isa, get_num_threads(), scheme, dtype, bias_dtype, rows, cols,
            size // cols, x.data_ptr(), out.data_ptr(), codes.data_ptr(), scales.data_ptr(),
            0 if global_scale is None else global_scale.data_ptr(), bias_address, 0, 0, 0,
        )
        # fmt: on
        return out

    def between(
        self, x: Tensor, out: Tensor, bias: Tensor | None = None
    ) -> Callable[[], None] | None:
        """A call that writes the product of what ``x`` then holds into ``out``, with no checks.

        None unless all three are plain, contiguous and on the CPU, and a call would be served now.
        They may change in value only, and ``out`` must not overlap the others. The call takes no
        notice of autograd, tracers or later settings.
        """
        product = self(x, bias)
        if product is None or self._call is None or type(out) is not Tensor or not out.is_cpu:
            return None
        if (out.shape, out.dtype) != (product.shape, product.dtype) or _dtype_of(out) is None:
            return None
        return _cpu.bind_linear(x, self._weight, bias, out)

    def _on_gpu(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        weight = self._weight
        if forced_backend.get() not in (None, "cuda"):
            return None
        for tensor in (x,) if bias is None else (x, bias):
            if (
                type(tensor) not in _PLAIN
                or tensor.device != self._gpu
                or _dtype_of(tensor) is None
            ):
                return None
        if x.shape[-1:] != (weight.cols,) or not x.numel():
            return None
        if bias is not None and bias.shape != (weight.rows,):
            return None
        out = x.new_empty(*x.shape[:-1], weight.rows)
        _cuda.linear(x, weight, bias, out)
        return out


def _dtype_of(tensor: Tensor) -> int | None:
    """None unless a kernel can read the tensor as it is."""
    if not tensor.is_contiguous() or tensor.is_neg() or not tensor.data_ptr():
        return None
    if is_grad_enabled() and tensor.requires_grad:
        return None
    return _dtype_id(tensor.dtype)
