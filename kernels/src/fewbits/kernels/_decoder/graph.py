"""Runs a token as one CUDA graph, which must first give the bits of the calls that it captured."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import fixed_shapes
from .fixed_shapes import Token
from .ops import Batch, Cache, Op

# torch allows one capture at a time in a process.
_capturing = threading.Lock()


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def capture(
    work: Callable[[], Tensor], device: torch.device
) -> tuple[Tensor, Callable[[], None], Tensor]:
    """The result of an ordinary call, a function that replays the call, and where that writes."""
    graph, side, own = (
        torch.cuda.CUDAGraph(),
        _side_stream(device),
        torch.cuda.current_stream(device),
    )
    with _capturing, torch.cuda.device(device), torch.cuda.stream(side):
        side.wait_stream(own)
        try:
            expected = work()  # which also loads whatever a capture may not
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        finally:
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
        device = batch.tokens.device
        if not self._has_run or (
            device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        ):
            self._has_run = True
            return self._work()
        if self._captured is not None:
            replay, logits = self._captured
            replay()
            return logits.clone()
        expected, replay, logits = capture(self._work, device)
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
