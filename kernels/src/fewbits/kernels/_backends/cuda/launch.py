"""The list of CUDA kernels, and the compile-time config, grid and arguments of a launch."""

from __future__ import annotations

import ctypes
import enum
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ..._key import words_of
from ..structs import DTYPE_IDS
from .tuning import Tuning

# As in device/common/config.cuh.
WARP, WARPS = 32, 8
THREADS = WARP * WARPS
REDUCTION_BYTES = WARPS * 8
# Enough thread blocks that the last wave is short, and few enough that their atomics cost nothing.
_BLOCKS_PER_MULTIPROCESSOR = 32

Argument = Tensor | int | None


class Gpu(NamedTuple):
    arch: int  # 90 for sm_90
    multiprocessors: int
    tuning: Tuning = Tuning()

    def grid(self, threads: int) -> int:
        """Thread blocks for a kernel that strides over this many threads' work."""
        return min(ceil_div(threads, THREADS), self.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR)


class Scaling(enum.IntEnum):
    """Where the matmul applies block scales: to the weight operand, or to the accumulators."""

    OPERAND = 0
    EACH_STEP = 1
    EACH_ROW = 2


class Config(NamedTuple):
    """The struct of device/common/config.cuh. Each distinct one is compiled on its own."""

    scheme: bytes
    arch: int
    dtype: torch.dtype
    aligned: bool
    team: int = 1
    operand: torch.dtype = torch.bfloat16
    scaling: Scaling = Scaling.OPERAND
    row_tiles: int = 1
    token_tiles: int = 1
    stochastic: bool = False
    output: torch.dtype = torch.float32
    activations: int = 0
    grouped: bool = False
    steps_ahead: int = 0
    planes: int = 1
    packs: bool = False

    def pack(self) -> bytes:
        fields = [DTYPE_IDS[f] if isinstance(f, torch.dtype) else f for f in self[1:]]
        return self.scheme + struct.pack(f"{len(fields)}i0q", *fields)  # padded as C++ pads it


class Kernel(NamedTuple):
    """A kernel takes ``pointers`` pointers, followed by ``integers`` 64-bit integers.

    With ``in_struct`` they are the members of its only parameter, where they can form arrays.
    """

    name: str
    file: str
    pointers: int
    integers: int
    in_struct: bool = False

    @property
    def parameter_types(self) -> tuple[type, ...]:
        return (ctypes.c_void_p,) * self.pointers + (ctypes.c_int64,) * self.integers


ENCODE_VALUES = Kernel("encode_values", "elementwise.cu", 4, 2)
DECODE_VALUES = Kernel("decode_values", "elementwise.cu", 3, 1)
DEQUANTIZE_MATRIX = Kernel("dequantize_matrix", "dequantize.cu", 4, 2)
QUANTIZE_BLOCKS = Kernel("quantize_blocks", "quantize.cu", 6, 3)
ENCODE_ODD_BLOCKS = Kernel("encode_odd_blocks", "quantize_odd.cu", 5, 3)
PART_MAXIMA = Kernel("part_maxima", "quantize_parts.cu", 2, 2)
PART_ERRORS = Kernel("part_errors", "quantize_parts.cu", 4, 2)
QUANTIZE_PARTS = Kernel("quantize_parts", "quantize_parts.cu", 8, 3)
LINEAR_FP32 = Kernel("linear_fp32", "linear_fp32.cu", 8, 7)
LINEAR_FEW = Kernel("linear_few", "linear_few.cu", 8, 7)
LINEAR_MANY = Kernel("linear_many", "linear_many.cu", 8, 7)
LINEAR_TRANSPOSED = Kernel("linear_transposed", "linear_transposed.cu", 7, 5)
FINISH_SUMS = Kernel("finish_sums", "finish.cu", 6, 6)
ROUND_ROWS = Kernel("round_rows", "round_input.cu", 6, 5)
ROUTE_PAIRS = Kernel("route_pairs", "routes.cu", 2, 4)
PHILOX_COUNTERS = Kernel("philox_counters", "draws.cu", 3, 2)
DRAW_DROPOUT = Kernel("draw_dropout", "draws.cu", 4, 9)
DRAW_UNIFORM = Kernel("draw_uniform", "draws.cu", 4, 9)
DRAW_NORMAL = Kernel("draw_normal", "draws.cu", 4, 9)
HADAMARD_MAXIMA = Kernel("hadamard_maxima", "hadamard_maxima.cu", 2, 2)
CAST_FP4 = Kernel("cast_fp4", "fp4_casts.cu", 6, 8)
TILE_MAXIMA = Kernel("tile_maxima", "tile_maxima.cu", 3, 2)
CAST_TILES = Kernel("cast_tiles", "casts.cu", 7, 3)
ADAM_TENSORS = 64  # in one launch
ADAMW_STEP = Kernel("adamw_step", "optimizer.cu", 4 * ADAM_TENSORS, 3 * ADAM_TENSORS + 6, True)


class Launch(NamedTuple):
    kernel: Kernel
    config: Config
    grid: int
    shared_bytes: int = 0  # the same for every launch of one kernel and config


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def is_aligned(cols: int, *tensors: Tensor) -> bool:
    """Whether every row holds whole runs of 32 elements, which the widest accesses can take."""
    return cols % 32 == 0 and not any(tensor.data_ptr() % 16 for tensor in tensors)


def key_arguments(key: Tensor | None) -> tuple[Tensor | None, int]:
    """A key on the GPU goes by its address, and one on the host by its value."""
    if key is None or not key.is_cpu:
        return key, 0
    return None, struct.unpack("=q", struct.pack("=2I", *words_of(key)))[0]
