"""Runs a token as one CUDA graph, which must first give the bits of the calls that it captured."""

from __future__ import annotations

import functools
import gc
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from .._backends.cuda import driver
from .._backends.forced import forced_backend
from . import fixed_shapes
from .fixed_shapes import Token
from .ops import Batch, Cache, Op

# torch allows one capture at a time in a process.
_capturing = threading.Lock()
_Result = TypeVar("_Result")
_MATMUL_SETTINGS = (
    "fp32_precision" if hasattr(torch.backends.cuda.matmul, "fp32_precision") else "allow_tf32",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


def may_capture(device: torch.device) -> bool:
    """Not the reference back end, which may wait for the GPU."""
    return serves(device) and forced_backend.get() != "reference" and not driver.obstacle(device)


def captured_settings() -> list[object]:
    """What decides which kernels a matmul launches, beside its operands."""
    flags = (getattr(torch.backends.cuda.matmul, name) for name in _MATMUL_SETTINGS)
    return [forced_backend.get(), torch.backends.cuda.preferred_blas_library(), *flags]


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def capture(
    work: Callable[[], _Result], device: torch.device
) -> tuple[_Result, Callable[[], None], _Result]:
    """The result of an ordinary call, a function that replays the call, and where that writes."""
    graph, side, own = (
        torch.cuda.CUDAGraph(),
        _side_stream(device),
        torch.cuda.current_stream(device),
    )
    with _capturing, torch.cuda.device(device), torch.cuda.stream(side):
        side.wait_stream(own)
        collects = gc.isenabled()
        gc.disable()  # freeing an older graph would spoil the capture
        try:
            expected = work()  # which also loads whatever a capture may not
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        finally:
            if collects:
                gc.enable()
            own.wait_stream(side)
    return expected, graph.replay, result


class TokenGraph:
    """Serves one set of caches. The ops' tensors and the caches must stay where they are."""

    def __init__(self, ops: Sequence[Op], caches: Sequence[Cache]) -> None:
        keys = caches[0].keys
        sequences, end = len(keys), max(cache.origin + cache.keys.shape[2] for cache in caches)
        with torch.inference_mode(False):  # or only that mode could write to them
            self._token = Token(
                tokens=keys.new_zeros(sequences, dtype=torch.int64),
                positions=keys.new_zeros(sequences, dtype=torch.int64),
                mask=keys.new_ones(sequences, end, dtype=torch.bool),
                past=keys.new_zeros(1, dtype=torch.int64),
                frequencies=keys.new_zeros(keys.shape[3] // 2, dtype=torch.float32),
                amplitude=keys.new_ones((), dtype=torch.float32),
            )
        self._work = functools.partial(fixed_shapes.run, ops, self._token, caches)
        self._has_run = False
        self._captured: tuple[Callable[[], None], Tensor] | None = None

    def run(self, batch: Batch) -> Tensor:
        """The first token is not captured, since a beam search brings new caches for each one."""
        self._take(batch)
        if not self._has_run:
            self._has_run = True
            return self._work()
        if self._captured is not None:
            replay, logits = self._captured
            replay()
            return logits.clone()
        expected, replay, logits = capture(self._work, batch.tokens.device)
        logits.fill_(torch.inf)
        replay()
        if not torch.allclose(logits, expected, rtol=0, atol=0, equal_nan=True):
            raise RuntimeError("its replay gave other logits than the calls that it captured")
        self._captured = replay, logits
        return logits.clone()

    def _take(self, batch: Batch) -> None:
        token = self._token
        token.tokens.copy_(batch.tokens[:, 0])
        token.positions.copy_(batch.positions[:, 0])
        mask = token.mask[:, : batch.past + 1]
        mask.fill_(True) if batch.mask is None else mask.copy_(batch.mask)
        token.past.fill_(batch.past)
        token.frequencies.copy_(batch.frequencies)
        token.amplitude.fill_(batch.amplitude)
