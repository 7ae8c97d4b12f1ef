"""Measures the kernels on a GPU against a plain copy and cuBLAS, and prints a table of targets."""

from __future__ import annotations

import argparse
import collections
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
    BoundLinear,
    Key,
    PackedMatrix,
    Scheme,
    backend,
    cast_fp4,
    cast_fp8,
    dequantize_blocks,
    grouped_linear,
    keyed_dropout,
    packed_linear,
    quantize_blocks,
    round_activations,
)
from fewbits.kernels import _decoder as ops

STREAMED = "nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8", "fp8-tensor", "fp8-block"
# A scale that depends on the whole tensor takes a second read of it.
READ_TWICE = "nvfp4", "fp8-tensor"
# The hidden width, the feed-forward width and the width of the keys.
LLAMAS = {"8B": (4096, 14336, 1024), "70B": (8192, 28672, 1024)}
# By the scheme and the activations, and then by the input's rows.
LINEAR_TARGETS: dict[tuple[str, str | None], dict[int, float | None]] = {
    ("nvfp4", None): {1: 3.0, 8: 3.0, 16: 3.0, 64: 1.5, 128: 1.0, 256: None, 2048: 0.9},
    ("fp8", "fp8"): {1: None, 2048: 1.5},
    ("nvfp4", "nvfp4"): {2048: None},
    ("mxfp4", None): {1: None},
}
DECODING_TARGET, LAUNCH_SECONDS, FULL_SIDE = 2.2, 10e-6, 8192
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
    # A rehearsal need only run.
    times, (rounds, repeats) = [], (ROUNDS, 8) if torch.cuda.is_initialized() else (1, 1)
    for _ in range(rounds):
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        wait()
        times.append((time.perf_counter() - start) / (repeats * len(copies)))
    return statistics.median(times)


def size_of(packed: PackedMatrix) -> int:
    return packed.codes.nbytes + packed.scales.nbytes


class Bench:
    def __init__(self, device: torch.device, side: int) -> None:
        self.device, self.side, self.on_gpu = device, side, device.type == "cuda"
        cache = torch.cuda.get_device_properties(device).L2_cache_size if self.on_gpu else 1
        self.cold_bytes = 6 * cache

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def copies_of(self, nbytes: int) -> range:
        """Enough that none is still in the cache when its turn comes again."""
        return range(max(math.ceil(self.cold_bytes / nbytes), 2))

    def dense(self, weight: Tensor) -> list[Tensor]:
        return [weight.clone() for _ in self.copies_of(weight.nbytes)]

    def packed(self, weight: Tensor, name: str) -> list[PackedMatrix]:
        scheme = Scheme.parse(name)
        size = size_of(quantize_blocks(weight, scheme)[0])
        return [quantize_blocks(weight, scheme)[0] for _ in self.copies_of(size)]

    def widths(self, model: str) -> list[int]:
        return [width * self.side // FULL_SIDE for width in LLAMAS[model]]

    def layers(self, model: str) -> Iterator[tuple[Tensor, int]]:
        """A weight of each shape in one of the model's blocks, and how many have that shape."""
        hidden, wide, keys = self.widths(model)
        for rows, cols, count in (
            (hidden, hidden, 2),
            (keys, hidden, 2),
            (wide, hidden, 2),
            (hidden, wide, 1),
        ):
            yield self.random(rows, cols), count

    def time(self, call: Callable[[Any], Any], copies: Sequence[Any]) -> float:
        return seconds_each(call, copies, graph=self.on_gpu)

    def streaming(self) -> Iterator[Figure]:
        weight = self.random(self.side, self.side)
        plain, dense = weight.nbytes, self.dense(weight)
        bandwidth = 2 * plain / self.time(torch.empty_like(weight).copy_, dense)

        def figure(
            work: str, call: Any, copies: Sequence[Any], written: float, reads: int
        ) -> Figure:
            seconds, peer = self.time(call, copies), f"copy, {bandwidth / 1e9:.0f} GB/s"
            ratio = (written + reads * plain) / seconds / bandwidth
            return Figure(
                work + ", two reads" * (reads - 1), seconds, peer, ratio, BANDWIDTH_TARGET
            )

        key = Key((1, 2))
        yield figure("Dropout", partial(keyed_dropout, p=0.1, key=key), dense, plain, 1)
        for name in STREAMED:
            packed, reads = self.packed(weight, name), 1 + (name in READ_TWICE)
            size, scheme = size_of(packed[0]), packed[0].scheme
            yield figure(
                f"Quantize {name}", partial(quantize_blocks, scheme=scheme), dense, size, reads
            )
            unpack = partial(dequantize_blocks, dtype=torch.bfloat16)
            yield figure(f"Dequantize {name}", unpack, packed, size, 1)
            if "fp8" in name:
                cast = partial(cast_fp8, scheme=scheme, transposed=True)
                reads += name == "fp8"  # the columns' scales
                yield figure(f"Training cast {name}, both ways", cast, dense, 2 * size, reads)
            elif "fp4" in name:
                cast = partial(cast_fp4, scheme=scheme, key=key)
                yield figure(f"Training cast {name}", cast, dense, size, reads)
                cast = partial(cast, transposed=True, hadamard=True)
                yield figure(f"Training cast {name}, Hadamard", cast, dense, size, reads)
                square = Scheme(scheme.element, (scheme.block[1],) * 2, scheme.scale)
                cast, size = partial(cast_fp4, scheme=square), packed[0].codes.nbytes
                yield figure(f"Training cast {name}, square blocks", cast, dense, size, reads)

    def linear(self, model: str) -> Iterator[Figure]:
        """The seven matmuls of a block together."""
        ours, theirs = collections.Counter[Any](), collections.Counter[int]()
        for weight, count in self.layers(model):
            dense = self.dense(weight)
            inputs = {
                rows: self.random(rows, weight.shape[1]) for rows in LINEAR_TARGETS["nvfp4", None]
            }
            for rows, x in inputs.items():
                theirs[rows] += count * self.time(partial(F.linear, x), dense)
            for (name, activations), targets in LINEAR_TARGETS.items():
                packed = self.packed(weight, name)
                for rows in targets:
                    call = partial(packed_linear, inputs[rows], activations=activations)
                    require_close(call(packed[0]), inputs[rows], packed[0], activations)
                    ours[name, activations, rows] += count * self.time(call, packed)
        for (name, activations, rows), seconds in ours.items():
            work = f"Linear {name}{f', {activations} activations' if activations else ''}"
            target = LINEAR_TARGETS[name, activations][rows]
            yield Figure(
                f"{work}, {model}, {rows}-row", seconds, "bf16", theirs[rows] / seconds, target
            )

    def input_gradient(self) -> Iterator[Figure]:
        weight, x = self.random(self.side, self.side), self.random(2048, self.side)
        theirs = self.time(x.mm, self.dense(weight))
        for name in "nvfp4", "fp8":
            seconds = self.time(
                partial(packed_linear, x, transposed=True), self.packed(weight, name)
            )
            yield Figure(
                f"Input gradient {name}, 2048-row", seconds, "bf16", theirs / seconds, None
            )

    def experts(self) -> Iterator[Figure]:
        """Eight that are chosen equally often, which one batched matmul can then serve too."""
        weight, x = self.random(self.side, self.side), self.random(2048, self.side)
        stacks = [each.view(8, -1, self.side).mT for each in self.dense(weight)]
        packed, experts = self.packed(weight, "nvfp4"), torch.arange(2048, device=self.device) % 8
        for work, rows, dense in (
            ("Experts", x, stacks),
            (
                "Input gradient of experts",
                self.random(2048, self.side // 8),
                [s.mT for s in stacks],
            ),
        ):
            call = partial(
                grouped_linear, rows, experts=experts, num_experts=8, transposed=rows is not x
            )
            ours, theirs = self.time(call, packed), self.time(rows.unflatten(0, (8, -1)).bmm, dense)
            yield Figure(f"{work} nvfp4, 2048-row", ours, "bf16", theirs / ours, None)

    def launch(self) -> Iterator[Figure]:
        """The kernel is so small that the host's time is all there is."""
        x = self.random(1, 128)
        bound = BoundLinear(quantize_blocks(self.random(16, 128), Scheme.parse("nvfp4"))[0])
        seconds = seconds_each(bound, [x] * 100, graph=False)
        yield Figure("A bound matmul, no graph", seconds, "10 µs", LAUNCH_SECONDS / seconds, 1.0)

    def decoding(self) -> Iterator[Figure]:
        ours, theirs = map(self._token, ("nvfp4", None))
        yield Figure("A token of 8B in nvfp4", ours, "bf16", theirs / ours, DECODING_TARGET)

    def _token(self, name: str | None) -> float:
        """After 512 others. The embedding and the output layer stay in bf16, as by default."""
        (hidden, wide, keys), words = self.widths("8B"), 128256 * self.side // FULL_SIDE
        head_dim, past = keys // 8, 512
        norm = ops.Norm(self.random(hidden).sign(), 1e-5)

        def weight(rows: int, cols: int, name: str | None = name) -> ops.Weight:
            matrix = self.random(rows, cols).div_(cols**0.5)
            return ops.Weight(quantize_blocks(matrix, Scheme.parse(name))[0] if name else matrix)

        model: list[ops.Op] = [ops.Embed(weight(words, hidden, None))]
        for _ in range(32):
            projections = (weight(rows, hidden) for rows in (hidden, keys, keys, hidden))
            model.append(ops.Attention(norm, *projections, head_dim, head_dim**-0.5))
            model.append(
                ops.FeedForward(
                    norm, weight(wide, hidden), weight(wide, hidden), weight(hidden, wide)
                )
            )
        decoder = ops.Decoder(
            [*model, ops.Logits(norm, weight(words, hidden, None))], torch.bfloat16
        )
        caches = decoder.bind(
            [ops.Cache(*self.random(2, 1, 8, past + 128, head_dim)) for _ in range(32)]
        )
        token = torch.ones(1, 1, dtype=torch.int64, device=self.device)
        frequencies = torch.logspace(0, -5, head_dim // 2, device=self.device)
        batch = ops.Batch(token, token * past, None, past, 1, frequencies)
        # The decoder captures its own graph, in the second call.
        return seconds_each(partial(decoder.run, caches=caches), [batch] * 2, graph=False)


def require_close(out: Tensor, x: Tensor, packed: PackedMatrix, activations: Any) -> None:
    """The bound of docs/formats.md, on a sample of the outputs."""
    weight, out = dequantize_blocks(packed)[::37].double(), out[:, ::37]
    x = (round_activations(x, activations) if activations else x).double()
    exact = x @ weight.T
    summing = (x.shape[1] + 8) * 2.0**-23 * (x.abs() @ weight.abs().T)
    if not ((out - exact).abs() <= summing + 2.0**-8 * (exact.abs() + summing)).all():
        raise SystemExit(f"The matmul is wrong for {len(x)} rows, so it was not timed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu is a rehearsal")
    parser.add_argument(
        "--side",
        type=int,
        default=FULL_SIDE,
        help="of the square weight; the others shrink with it",
    )
    options = parser.parse_args()
    name = "CPU rehearsal"
    if options.device.type == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch sees no GPU.")
        torch.cuda.set_device(options.device.index or 0)
        name = torch.cuda.get_device_name()
    bench = Bench(options.device, options.side)
    print(f"{name}, torch {torch.__version__}, side {options.side}\n")
    print("| Work | Microseconds | Peer | Ratio | Target | |\n" + "| --- " * 6 + "|")
    parts = {f"Linear, {model}": bench.linear(model) for model in LLAMAS}
    parts |= {"Launch": bench.launch(), "Streaming": bench.streaming()}
    parts |= {"Decoding": bench.decoding(), "Input gradient": bench.input_gradient()}
    parts["Experts"] = bench.experts()
    # Forced, so that the reference back end is never timed in a kernel's place.
    with backend("cuda") if bench.on_gpu else contextlib.nullcontext():
        for part, figures in parts.items():
            try:
                for figure in figures:
                    print(
                        (figure if bench.on_gpu else figure._replace(target=None)).row(), flush=True
                    )
            except torch.OutOfMemoryError:
                print(f"| {part} | out of memory | | | | |", flush=True)


if __name__ == "__main__":
    main()
