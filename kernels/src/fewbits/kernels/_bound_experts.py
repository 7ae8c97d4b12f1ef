"""A fast path for grouped_linear on a CPU, which validates the stack once."""

from __future__ import annotations

import torch
from torch import Tensor, get_num_threads

from ._activations import Activations, input_rounding
from ._backends import cpu
from ._backends.forced import forced_backend
from ._bound_linear import _bias_on_cpu, _bind, _Binding, _dtype_of, _fingerprint
from ._internals import is_intercepted
from ._packed import PackedMatrix


class BoundExperts:
    """As ``BoundLinear``, for a matrix of ``experts``. After None, use ``grouped_linear``."""

    __slots__ = ("_binding", "_count", "_parts", "_rounding", "_weight")

    def __init__(
        self,
        weight: PackedMatrix,
        num_experts: int,
        *,
        activations: Activations | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        device = weight.codes.device
        self._rounding = input_rounding(
            "BoundExperts", activations, input_scale, device, num_experts
        )
        self._weight, self._count, self._parts = weight, num_experts, (*weight[2:], input_scale)
        # A binding, and the kernel's settings by the number of outputs for each input.
        self._binding: tuple[_Binding, dict[int, bytes]] = _Binding(), {}

    def _rebind(self) -> _Binding:
        weight, count = self._weight, self._count
        runs = 1 if weight.global_scale is None else weight.global_scale.numel()
        if count < 1 or weight.rows % count or runs not in (1, count):
            return _Binding(_fingerprint(self._parts))
        return _bind(weight, self._rounding, count)

    def __call__(self, x: Tensor, experts: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if type(x) is not Tensor or type(experts) is not Tensor or is_intercepted():
            return None
        binding, descriptions = self._binding
        if _fingerprint(self._parts) != binding.fingerprint:
            binding, descriptions = self._binding = self._rebind(), {}
        if binding.call is None or forced_backend.get() not in (None, "cpu"):
            return None
        (run, isa, _, rows, cols), parts, count = binding.call, binding.fingerprint, self._count
        if not (x.is_cpu and experts.is_cpu and experts.dtype is torch.int64 and experts.numel()):
            return None
        shape, dtype = experts.shape, _dtype_of(x)
        if dtype is None or len(shape) != 2 or x.shape not in ((shape[0], cols), (*shape, cols)):
            return None
        if not experts.is_contiguous() or experts.is_neg() or not experts.data_ptr():
            return None
        ids = experts.tolist()
        if min(map(min, ids)) < 0 or max(map(max, ids)) > count:
            return None
        addend = (0, 0) if bias is None else _bias_on_cpu(bias, (count, rows // count))
        if addend is None:
            return None
        bias_dtype, bias_address = addend
        shared = shape[1] if x.ndim == 2 else 1
        if shared not in descriptions:
            descriptions[shared] = cpu.describe_linear(self._weight, self._rounding, count, shared)
        out = x.new_empty(*shape, rows // count)
        # fmt: off
        run(
            cpu.LINEAR, isa, get_num_threads(), descriptions[shared], dtype, bias_dtype, rows, cols,
            shape.numel(), x.data_ptr(), out.data_ptr(), parts[0], parts[1], parts[2],
            bias_address, parts[3], 0, experts.data_ptr(),
        )
        # fmt: on
        return out
