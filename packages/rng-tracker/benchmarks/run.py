"""Times keyed dropout and fills beside torch's, and the tracker's fork. Prints a Markdown table."""

from __future__ import annotations

import argparse
import ctypes
import platform
import statistics
import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F

from fewbits.rng_tracker import RNGStatesTracker, dropout, key, normal_, uniform_

CPU_SPEEDUPS = {"dropout": 10, "uniform_": 5, "normal_": 4}
FORK_MICROSECONDS = 20
GPU_SHARE_OF_COPY = 0.8


def medians(works: list[Callable[[], object]], device: torch.device, rounds: int) -> list[float]:
    """Milliseconds per call. The works take turns, so that a noisy moment hits them all."""
    calls = 3 if device.type == "cpu" else 100

    def turn(work: Callable[[], object]) -> float:
        start = timeit.default_timer()
        for _ in range(calls):
            work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return 1e3 * (timeit.default_timer() - start) / calls

    _warm_up, *turns = ([turn(work) for work in works] for _ in range(rounds + 1))
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |")


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else 'MISSED'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--size", type=int, default=4096, help="rows and columns")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--fresh-pages", action="store_true", help="let malloc map new pages for each output"
    )
    options = parser.parse_args()
    device = options.device
    reuse = platform.libc_ver()[0] == "glibc" and not options.fresh_pages
    if reuse:  # For both sides: page faults on a fresh output can take longer than the work.
        for parameter, value in {-1: 2**31 - 1, -4: 0}.items():  # M_TRIM_THRESHOLD, M_MMAP_MAX
            ctypes.CDLL(None).mallopt(parameter, value)

    k = key(0, "benchmark")
    x = normal_(torch.empty(options.size, options.size, dtype=torch.bfloat16, device=device), k)
    out = torch.empty_like(x)
    races = {
        "dropout": [lambda: dropout(x, 0.1, k), lambda: F.dropout(x, 0.1)],
        "uniform_": [lambda: uniform_(out, k), out.uniform_],
        "normal_": [lambda: normal_(out, k), out.normal_],
    }
    print(
        f"{options.size}x{options.size} bf16 on {device}, torch {torch.__version__}, "
        f"{torch.get_num_threads()} threads, {'reused' if reuse else 'fresh'} host pages\n"
    )
    row("Work", "fewbits", "torch", "`copy_`", "Speed-up", "Target")
    row(*["---"] * 6)
    for name, works in races.items():
        ours, torchs, copy = medians([*works, lambda: out.copy_(x)], device, options.rounds)
        target = ""
        if device.type == "cpu":
            target = verdict(f"{CPU_SPEEDUPS[name]}x", torchs / ours >= CPU_SPEEDUPS[name])
        elif name == "dropout":
            wanted = f"{GPU_SHARE_OF_COPY:.0%} of copy bandwidth (is {copy / ours:.0%})"
            target = verdict(wanted, copy / ours >= GPU_SHARE_OF_COPY)
        times = (f"{time:.3g} ms" for time in (ours, torchs, copy))
        row(f"`{name}`", *times, f"{torchs / ours:.1f}x", target)

    tracker = RNGStatesTracker(device)
    tracker.add("stream", 0)

    def fork() -> None:
        with tracker.fork("stream"):
            pass

    cost = 1e3 * statistics.median(timeit.repeat(fork, number=1000, repeat=options.rounds))
    target = verdict(f"under {FORK_MICROSECONDS} µs", cost < FORK_MICROSECONDS)
    row("`fork`", f"{cost:.3g} µs", "", "", "", target)


if __name__ == "__main__":
    main()
