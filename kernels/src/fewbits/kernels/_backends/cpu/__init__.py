"""The cpu back end: hands contiguous, validated, non-empty tensors to the extension."""

from __future__ import annotations

import array
import functools
import itertools
import struct

import torch
from torch import Tensor

from ..._activations import InputRounding
from ..._formats import FloatFormat
from ..._packed import PackedMatrix
from ..draw import Constants, Draw, Purpose
from ..reference import activations, composed
from ..structs import (
    ACTIVATION_IDS,
    DTYPE_IDS,
    NO_SCHEME,
    describe_draw,
    describe_format,
    describe_scheme,
)
from ..training_args import AdamStep, AdamTensors, Cast, Fp4Cast
from . import extension

# As in csrc/runtime/api.h.
ENCODE, DECODE, QUANTIZE, DEQUANTIZE, LINEAR, PHILOX, DRAW, MAXIMA, CAST, ADAMW = range(10)
HADAMARD_MAXIMA, CAST_FP4 = range(10, 12)


class Addresses:
    """Stands for a buffer that holds the address of each of these tensors."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self._table = array.array(
            "Q", struct.pack(f"{len(tensors)}Q", *map(Tensor.data_ptr, tensors))
        )

    def data_ptr(self) -> int:
        return self._table.buffer_info()[0]


Buffers = tuple[Tensor | Addresses | None, ...]


def _bind(
    op: int, scheme: bytes, numbers: tuple[int, ...], buffers: Buffers, draw: Draw | None = None
) -> functools.partial[None]:
    """numbers: dtype, bias dtype, rows, cols, batch. buffers: ``Call``'s pointers, in order."""
    library = extension.load()
    assert not isinstance(library, str)
    addresses = [0 if b is None else b.data_ptr() for b in all_buffers(buffers, draw)]
    settings = op, int(library.isa), torch.get_num_threads(), scheme + describe_draw(draw)
    return functools.partial(library.module.run, *settings, *numbers, *addresses)


def launch(
    op: int, scheme: bytes, numbers: tuple[int, ...], buffers: Buffers, draw: Draw | None = None
) -> None:
    _bind(op, scheme, numbers, buffers, draw)()


def has_memory(tensor: Tensor) -> bool:
    """Whether a tensor is contiguous and its storage holds it. Offloading frees storages."""
    if tensor.layout is not torch.strided or not tensor.is_contiguous() or not tensor.numel():
        return False
    end = tensor.storage_offset() * tensor.element_size() + tensor.nbytes
    return end <= tensor.untyped_storage().nbytes()


def require_memory(operation: str, tensors: tuple[Tensor | None, ...]) -> None:
    if any(t is not None and t.is_contiguous() and not has_memory(t) for t in tensors):
        raise RuntimeError(
            f"{operation}: the storage of a tensor was freed or shrunk. Restore it first."
        )


def all_buffers(buffers: Buffers, draw: Draw | None) -> Buffers:
    """One for each of ``Call``'s nine pointers, of which a draw supplies the last two."""
    if draw is None:
        return *buffers, *[None] * (9 - len(buffers))
    return *buffers, draw.key, draw.row_ids


def encode(x: Tensor, fmt: FloatFormat, out: Tensor, largest: Tensor, noise: Draw | None) -> None:
    numbers = DTYPE_IDS[x.dtype], 0, 1, x.numel(), 0
    launch(ENCODE, describe_format(fmt), numbers, (x, None, out, None, None, None, largest), noise)


def decode(codes: Tensor, fmt: FloatFormat, out: Tensor, largest: Tensor) -> None:
    numbers = DTYPE_IDS[out.dtype], 0, 1, out.numel(), 0
    launch(DECODE, describe_format(fmt), numbers, (None, out, codes, None, None, None, largest))


def quantize(
    x: Tensor, search: bool, out: PackedMatrix, largest: Tensor, noise: Draw | None
) -> None:
    numbers = DTYPE_IDS[x.dtype], 0, out.rows, out.cols, 0
    buffers = x, None, out.codes, out.scales, out.global_scale, None, largest
    launch(QUANTIZE, describe_scheme(out.scheme._spec, search), numbers, buffers, noise)


def dequantize(packed: PackedMatrix, out: Tensor) -> None:
    require_memory("dequantize_blocks", packed[2:])
    numbers = DTYPE_IDS[out.dtype], 0, packed.rows, packed.cols, 0
    buffers = None, out, packed.codes, packed.scales, packed.global_scale, None, None
    launch(DEQUANTIZE, describe_scheme(packed.scheme._spec), numbers, buffers)


def describe_linear(
    packed: PackedMatrix,
    rounding: InputRounding | None,
    num_experts: int = 0,
    outputs_per_input: int = 1,
) -> bytes:
    """The scheme, and the struct ``Linear`` of csrc/runtime/api.h."""
    name, input_scale = rounding or (None, None)
    runs, scales = (0 if t is None else t.numel() for t in (packed.global_scale, input_scale))
    options = runs, num_experts, outputs_per_input, ACTIVATION_IDS[name], scales
    return describe_scheme(packed.scheme._spec) + struct.pack("=3q2i", *options)


def _linear_arguments(
    x: Tensor,
    packed: PackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    rounding: InputRounding | None,
) -> tuple[tuple[int, ...], Buffers]:
    _, cols, codes, scales, global_scale = packed
    input_scale = None if rounding is None else rounding.input_scale
    require_memory("packed_linear", (codes, scales, global_scale, input_scale))
    bias_dtype = 0 if bias is None else DTYPE_IDS[bias.dtype]
    numbers = DTYPE_IDS[x.dtype], bias_dtype, codes.shape[0], cols, out.numel() // out.shape[-1]
    return numbers, (x, out, codes, scales, global_scale, bias, input_scale)


def rounded_linear(
    x: Tensor,
    packed: PackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    rounding: InputRounding | None = None,
) -> None:
    arguments = _linear_arguments(x, packed, bias, out, rounding)
    launch(LINEAR, describe_linear(packed, rounding), *arguments)


linear, round_input = rounded_linear, activations.round_input


def grouped_linear(
    x: Tensor,
    packed: PackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    rounding: InputRounding | None,
    experts: Tensor,
    num_experts: int,
) -> None:
    ids = experts.tolist()
    composed.require_experts(min(ids), max(ids), num_experts)
    numbers, buffers = _linear_arguments(x, packed, bias, out, rounding)
    description = describe_linear(packed, rounding, num_experts, len(ids) // len(x))
    launch(LINEAR, description, numbers, (*buffers, None, experts))


def bind_linear(
    x: Tensor,
    packed: PackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    rounding: InputRounding | None,
) -> functools.partial[None]:
    numbers, tensors = _linear_arguments(x, packed, bias, out, rounding)
    call = _bind(LINEAR, describe_linear(packed, rounding), numbers, tensors)
    # A tensor can be pointed at other memory, so it is the storages that keep the addresses valid.
    vars(call)["storages"] = [t.untyped_storage() for t in tensors if isinstance(t, Tensor)]
    return call


def philox(counter: Tensor, key: Tensor, out: Tensor) -> None:
    numbers, draw = (0, 0, 1, out.numel() // 4, 0), Draw(Purpose.UNIFORM, Constants(), key)
    launch(PHILOX, NO_SCHEME, numbers, (counter, out, *[None] * 5), draw)


def random(x: Tensor | None, draw: Draw, out: Tensor) -> None:
    numbers = DTYPE_IDS[out.dtype], 0, *out.shape, 0
    launch(DRAW, NO_SCHEME, numbers, (x, out, *[None] * 5), draw)


def maxima(x: Tensor, lines: Tensor | None, largest: Tensor) -> None:
    numbers = DTYPE_IDS[x.dtype], 0, *x.shape, 0
    launch(MAXIMA, NO_SCHEME, numbers, (x, lines, None, None, None, None, largest))


def hadamard_maxima(x: Tensor, out: Tensor) -> None:
    numbers = DTYPE_IDS[x.dtype], 0, *x.shape, 0
    launch(HADAMARD_MAXIMA, NO_SCHEME, numbers, (x, out[1], None, None, None, None, out[0]))


def cast_fp4(x: Tensor, job: Fp4Cast, out: PackedMatrix) -> None:
    numbers = DTYPE_IDS[x.dtype], 0, *x.shape, 0
    options = struct.pack("=2q2I", *job.origin, job.transposed, job.hadamard)
    buffers = x, None, out.codes, out.scales, out.global_scale, job.amax, None, job.key
    launch(CAST_FP4, describe_scheme(out.scheme._spec) + options, numbers, buffers)


def cast(x: Tensor, job: Cast, largest: Tensor) -> None:
    numbers = DTYPE_IDS[x.dtype], 0, *x.shape, 0
    for transposed, out in enumerate((job.straight, job.transposed)):
        if out is not None:
            options = struct.pack("=2I", transposed, job.given_is_scale)
            buffers = x, None, out.codes, out.scales, job.given, None, largest
            launch(CAST, describe_scheme(job.scheme._spec) + options, numbers, buffers)


def adamw(tensors: AdamTensors, step: AdamStep) -> None:
    params, grads, codes, squares, noises = tensors
    starts = itertools.accumulate([param.numel() for param in params], initial=0)
    table = torch.frombuffer(array.array("q", [*starts, *noises]), dtype=torch.int64)
    buffers = Addresses([*params, *grads, *codes, *squares]), *[None] * 7, table
    numbers = DTYPE_IDS[params[0].dtype], 0, len(params), 0, 0
    launch(ADAMW, NO_SCHEME + step.pack(), numbers, buffers)
