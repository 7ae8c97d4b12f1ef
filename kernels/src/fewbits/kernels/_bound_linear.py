"""A fast path for packed_linear, which validates the weight once instead of on every call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from ._activations import Activations, InputRounding, input_rounding
from ._backends import cpu, cuda
from ._backends.cpu import extension
from ._backends.cuda import driver
from ._backends.forced import forced_backend
from ._backends.structs import DTYPE_IDS
from ._internals import is_intercepted
from ._ops.linear import multiply, packed_linear
from ._packed import PackedMatrix, require_form

_PLAIN = (Tensor, torch.nn.Parameter)
_dtype_id = DTYPE_IDS.get
_address_of, _backend = Tensor.data_ptr, forced_backend.get
_MAX_LAUNCHES = 64
# The output's shape, and a function of three addresses unless the matmul needs more than that.
_Launch = tuple[tuple[int, ...], Callable[[int, int, int], None] | None]


@dataclass(frozen=True, slots=True)
class _Binding:
    """A weight as it was validated. Threads share it, so it is replaced when the weight moves."""

    fingerprint: tuple[int, ...] = ()
    storages: tuple[torch.UntypedStorage, ...] = ()  # alive even if a tensor is pointed elsewhere
    gpu: torch.device | None = None
    call: tuple[Callable[..., None], int, bytes, int, int] | None = None
    # A GPU's prepared launches, by the input's shape and dtype and the bias's dtype.
    launches: dict[tuple[object, ...], _Launch] = field(default_factory=dict)


class BoundLinear:
    """A shortcut for ``packed_linear`` in eager inference, where it gives the same bits.

    Between a model's layers the CPU's caches are cold, and torch's dispatcher and the checks on the
    weight then cost more than a small matmul. A call returns None, and the caller should then use
    ``packed_linear``, if its arguments are unusual or invalid, or if autograd, autocast, a tracer,
    a transform, a dispatch mode or the profiler is involved. If the weight's tensors have moved or
    changed in size, the call validates them again. Threads may share one instance.
    """

    __slots__ = ("_binding", "_options", "_parts", "_rounding", "_weight")

    def __init__(
        self,
        weight: PackedMatrix,
        *,
        activations: Activations | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        weight.validate()
        self._rounding = input_rounding(
            "BoundLinear", activations, input_scale, weight.codes.device
        )
        self._weight, self._parts, self._binding = weight, (*weight[2:], input_scale), _Binding()
        self._options: dict[str, Any] = {"activations": activations, "input_scale": input_scale}

    def __reduce__(self) -> tuple[Callable[..., BoundLinear], tuple[PackedMatrix]]:
        has_options = self._rounding is not None
        return partial(type(self), **self._options) if has_options else type(self), (self._weight,)

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if type(x) is not Tensor or is_intercepted():
            return None
        binding = self._binding
        if _fingerprint(self._parts) != binding.fingerprint:
            binding = self._binding = _bind(self._weight, self._rounding)
        if binding.call is None:
            return None if binding.gpu is None else self._on_gpu(x, bias, binding)
        if _backend() not in (None, "cpu"):
            return None
        (run, isa, scheme, rows, cols), parts = binding.call, binding.fingerprint
        # _dtype_of, written out for speed.
        if not (x.is_cpu and x.is_contiguous() and (address := x.data_ptr())) or x.is_neg():
            return None
        dtype, shape, size = _dtype_id(x.dtype), [*x.shape], x.numel()
        if dtype is None or (is_grad_enabled() and x.requires_grad):
            return None
        if not (size and shape and shape.pop() == cols):
            return None
        if (addend := (0, 0) if bias is None else _bias_on_cpu(bias, (rows,))) is None:
            return None
        bias_dtype, bias_address = addend
        out = x.new_empty(*shape, rows)
        # fmt: off
        run(
            cpu.LINEAR, isa, get_num_threads(), scheme, dtype, bias_dtype, rows, cols,
            size // cols, address, out.data_ptr(), parts[0], parts[1], parts[2],
            bias_address, parts[3], 0, 0,
        )
        # fmt: on
        return out

    def between(
        self, x: Tensor, out: Tensor, bias: Tensor | None = None
    ) -> Callable[[], None] | None:
        """Returns a function that writes the matmul of the current values of ``x`` into ``out``.

        The result is None unless all three are ordinary contiguous CPU tensors that an ordinary
        call would accept now. They and the weight must keep their shapes and dtypes, and ``out``
        must not overlap the others. The function notices when a tensor moves to other memory, and
        when the back end or the number of threads changes. It checks nothing else, and ignores
        autograd and tracers.
        """
        tensors = [t for t in (x, out, bias, *self._parts) if t is not None]
        bound = self._bind_between(x, out, bias, tensors)

        def call() -> None:
            nonlocal bound
            key, run = bound
            if [_backend(), get_num_threads(), *map(_address_of, tensors)] != key:
                with torch.no_grad():
                    key, run = bound = self._bind_between(x, out, bias, tensors)
            if run is None:
                self._fill(x, out, bias)
            else:
                run()

        return None if bound[1] is None else call

    def _bind_between(
        self, x: Tensor, out: Tensor, bias: Tensor | None, tensors: list[Tensor]
    ) -> tuple[list[object], Callable[[], None] | None]:
        """The state that must not change, and a call on raw addresses that relies on it."""
        if not all(type(t) in _PLAIN and t.is_cpu and cpu.has_memory(t) for t in tensors):
            return [], None
        # Read first, so that a move in the meantime is noticed by the next call.
        key: list[object] = [_backend(), get_num_threads(), *map(_address_of, tensors)]
        result = self(x, bias)
        if result is None or type(out) is not Tensor:
            return [], None
        if (out.shape, out.dtype) != (result.shape, result.dtype) or _dtype_of(out) is None:
            return [], None
        return key, cpu.bind_linear(x, self._weight, bias, out, self._rounding)

    def _fill(self, x: Tensor, out: Tensor, bias: Tensor | None) -> None:
        """The slow path, for tensors that can no longer be passed by address."""
        cpu.require_memory("BoundLinear.between", (x, out, bias))
        with torch.no_grad():
            result = packed_linear(x, self._weight, bias, **self._options)
            require_form("The output of between", out, result.shape, x.dtype, x.device)
            out.copy_(result)

    def _on_gpu(self, x: Tensor, bias: Tensor | None, binding: _Binding) -> Tensor | None:
        weight, gpu, launches = self._weight, binding.gpu, binding.launches
        if _backend() not in (None, "cuda") or x.device != gpu or _dtype_of(x) is None:
            return None
        if bias is not None and not (
            type(bias) in _PLAIN
            and bias.device == gpu
            and _dtype_of(bias) is not None
            and bias.shape == (weight.rows,)
        ):
            return None
        key = x.shape, x.dtype, None if bias is None else bias.dtype
        if (launch := launches.get(key)) is None:
            if x.shape[-1:] != (weight.cols,) or not x.numel():
                return None
            if len(launches) >= _MAX_LAUNCHES:
                launches.clear()
            run, scale = None, weight.global_scale
            if self._rounding is None and (scale is None or not scale.ndim):
                run = cuda.prepare_linear(weight, x.numel() // weight.cols, *key[1:])
            launch = launches[key] = (*x.shape[:-1], weight.rows), run
        (shape, run), address = launch, x.data_ptr()
        out = x.new_empty(*shape)
        if run is None or address % 16:
            multiply(cuda, False, x, weight, bias, out, self._rounding)
        else:
            run(address, 0 if bias is None else bias.data_ptr(), out.data_ptr())
        return out


def _fingerprint(parts: tuple[Tensor, Tensor, Tensor | None, Tensor | None]) -> tuple[int, ...]:
    """The four addresses, then sizes and contiguity. Empty if a tensor has no storage."""
    codes, scales, global_scale, input_scale = parts
    # fmt: off
    try:
        return (
            codes.data_ptr(), scales.data_ptr(),
            0 if global_scale is None else global_scale.data_ptr(),
            0 if input_scale is None else input_scale.data_ptr(),
            codes.nbytes, scales.nbytes, codes.is_contiguous(), scales.is_contiguous(),
            0 if global_scale is None else global_scale.is_contiguous() and global_scale.nbytes,
            0 if input_scale is None else input_scale.nbytes,
        )
    except RuntimeError:  # a tensor without storage
        return ()
    # fmt: on


def _bind(
    weight: PackedMatrix, rounding: InputRounding | None, num_experts: int | None = None
) -> _Binding:
    activations, input_scale = rounding or (None, None)
    if not all(part is None or type(part) is Tensor for part in (*weight[2:], input_scale)):
        return _Binding()
    # Nobody else has these aliases, so what is validated is what is recorded.
    codes, scales = weight.codes.data, weight.scales.data
    global_scale, input_scale = (t if t is None else t.data for t in (weight[4], input_scale))
    parts = codes, scales, global_scale, input_scale
    present = [part for part in parts if part is not None]
    if not all(map(cpu.has_memory, present)):
        return _Binding()
    weight = PackedMatrix(weight.scheme, weight.cols, *parts[:3])
    try:
        weight.validate()
        rounding = input_rounding(
            "BoundLinear", activations, input_scale, codes.device, num_experts
        )
    except ValueError:
        return _Binding()
    fingerprint, storages = _fingerprint(parts), tuple(part.untyped_storage() for part in present)
    if weight.codes.is_cuda and driver.obstacle(weight.codes.device) is None:
        return _Binding(fingerprint, storages, gpu=weight.codes.device)
    if not weight.codes.is_cpu or isinstance(library := extension.load(), str):
        return _Binding(fingerprint, storages)
    scheme = cpu.describe_linear(weight, rounding)
    call = library.module.run, int(library.isa), scheme, weight.rows, weight.cols
    return _Binding(fingerprint, storages, call=call)


def _bias_on_cpu(bias: Tensor, shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Its dtype's number and its address, unless a kernel cannot read it as it is."""
    dtype = _dtype_of(bias) if type(bias) in _PLAIN and bias.is_cpu else None
    return None if dtype is None or bias.shape != shape else (dtype, bias.data_ptr())


def _dtype_of(tensor: Tensor) -> int | None:
    """None unless a kernel can read the tensor as it is."""
    if not tensor.is_contiguous() or tensor.is_neg() or not tensor.data_ptr():
        return None
    if is_grad_enabled() and tensor.requires_grad:
        return None
    return _dtype_id(tensor.dtype)
