"""Measures the kernels on a GPU against a plain copy and cuBLAS, and prints a table of targets."""

from __future__ import annotations

import argparse
import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fewbits.kernels import (
    Key,
    PackedMatrix,
    Scheme,
    backend,
    dequantize_blocks,
    keyed_dropout,
    packed_linear,
    quantize_blocks,
)

STREAMED = "nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8", "fp8-tensor", "fp8-block"
# A scale that depends on the whole tensor takes a second read of it.
READ_TWICE = "nvfp4", "fp8-tensor"
LINEAR_TARGETS = {1: 3.0, 8: 3.0, 16: 3.0, 64: None, 256: None, 2048: 0.85}
BANDWIDTH_TARGET = 0.8
ROUNDS = 7


class Figure(NamedTuple):
    work: str
    seconds: float
    peer: str
    ratio: float
    target: float | None

    def row(self) -> str:
        verdict = (
            "" if self.target is None else "met" if self.ratio >= self.target else "**missed**"
        )
        cells = self.work, f"{self.seconds * 1e6:.1f}", self.peer, f"{self.ratio:.2f}"
        return f"| {' | '.join(cells)} | {self.target or ''} | {verdict} |"


def seconds_each(call: Callable[[Any], Any], copies: Sequence[Any], graph: bool) -> float:
    """The median time of a call, taking the copies in turn. A graph leaves out Python's share."""

    def work() -> None:
        for copy in copies:
            call(copy)

    work()
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    if graph:
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            work()
        work = captured.replay
    times = []
    for _ in range(ROUNDS):
        wait()
        start = time.perf_counter()
        for _ in range(8):
            work()
        wait()
        times.append((time.perf_counter() - start) / (8 * len(copies)))
    return statistics.median(times)


def size_of(packed: PackedMatrix) -> int:
    return packed.codes.nbytes + packed.scales.nbytes


class Bench:
    def __init__(self, device: torch.device, side: int) -> None:
        self.on_gpu = device.type == "cuda"
        self.weight = torch.randn(side, side, dtype=torch.bfloat16, device=device)
        cache = torch.cuda.get_device_properties(device).L2_cache_size if self.on_gpu else 1
        self.cold_bytes = 6 * cache
        self.dense = [self.weight.clone() for _ in self.copies_of(self.weight.nbytes)]

    def copies_of(self, nbytes: int) -> range:
        """Enough that none is still in the cache when its turn comes again."""
        return range(max(math.ceil(self.cold_bytes / nbytes), 2))

    def packed(self, scheme: Scheme) -> list[PackedMatrix]:
        size = size_of(quantize_blocks(self.weight, scheme)[0])
        return [quantize_blocks(self.weight, scheme)[0] for _ in self.copies_of(size)]

    def time(self, call: Callable[[Any], Any], copies: Sequence[Any]) -> float:
        return seconds_each(call, copies, graph=self.on_gpu)

    def streaming(self) -> Iterator[Figure]:
        plain = self.weight.nbytes
        bandwidth = 2 * plain / self.time(torch.empty_like(self.weight).copy_, self.dense)
        peer = f"copy, {bandwidth / 1e9:.0f} GB/s"
        seconds = self.time(partial(keyed_dropout, p=0.1, key=Key((1, 2))), self.dense)
        yield Figure("Dropout", seconds, peer, 2 * plain / seconds / bandwidth, BANDWIDTH_TARGET)
        for name in STREAMED:
            scheme = Scheme.parse(name)
            packed, reads = self.packed(scheme), 1 + (name in READ_TWICE)
            for work, call, copies, moved in [
                ("Quantize", partial(quantize_blocks, scheme=scheme), self.dense, reads * plain),
                ("Dequantize", partial(dequantize_blocks, dtype=torch.bfloat16), packed, plain),
            ]:
                seconds = self.time(call, copies)
                ratio = (moved + size_of(packed[0])) / seconds / bandwidth
                label = f"{work} {name}{', two reads' if moved > plain else ''}"
                yield Figure(label, seconds, peer, ratio, BANDWIDTH_TARGET)

    def linear(self, name: str) -> Iterator[Figure]:
        packed = self.packed(Scheme.parse(name))
        exact = dequantize_blocks(packed[0]).double()
        for rows, target in LINEAR_TARGETS.items():
            x = torch.randn_like(self.weight[:1].expand(rows, -1))
            ours, theirs = partial(packed_linear, x), partial(F.linear, x)
            require_close(ours(packed[0]), x, exact)
            seconds, label = self.time(ours, packed), f"Linear {name}, {rows}-row"
            yield Figure(label, seconds, "bf16", self.time(theirs, self.dense) / seconds, target)
            if rows == 1:
                seconds = seconds_each(ours, packed, graph=False)
                ratio = seconds_each(theirs, self.dense, graph=False) / seconds
                yield Figure(f"{label}, no graph", seconds, "bf16", ratio, None)


def require_close(out: Tensor, x: Tensor, weight: Tensor) -> None:
    exact = x.double() @ weight.T
    summing = (x.shape[1] + 8) * 2.0**-24 * (x.double().abs() @ weight.abs().T)
    if not ((out - exact).abs() <= summing + 2.0**-8 * (exact.abs() + summing)).all():
        raise SystemExit(f"The matmul is wrong for {len(x)} rows, so it was not timed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu is a rehearsal")
    parser.add_argument("--side", type=int, default=8192, help="of the square bf16 weight")
    options = parser.parse_args()
    name = "CPU rehearsal"
    if options.device.type == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch sees no GPU.")
        torch.cuda.set_device(options.device.index or 0)
        name = torch.cuda.get_device_name()
    bench = Bench(options.device, options.side)
    print(f"{name}, torch {torch.__version__}, {options.side} x {options.side} bf16\n")
    print("| Work | Microseconds | Peer | Ratio | Target | |\n" + "| --- " * 6 + "|")
    # Forced, so that the reference back end is never timed in a kernel's place.
    with backend("cuda") if bench.on_gpu else contextlib.nullcontext():
        for figures in bench.linear("nvfp4"), bench.streaming(), bench.linear("mxfp4"):
            for figure in figures:
                if not bench.on_gpu:
                    figure = figure._replace(target=None)
                print(figure.row(), flush=True)


if __name__ == "__main__":
    main()
