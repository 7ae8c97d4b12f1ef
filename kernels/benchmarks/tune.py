"""Measures where each route of the CUDA matmul gives way to the next, on this GPU.

With --write it records that under the GPU's name in the package's tuning.json.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Sequence
from functools import partial
from unittest import mock

import torch
from gpu import FULL_SIDE, Bench

from fewbits.kernels import packed_linear
from fewbits.kernels._backends.cuda import driver
from fewbits.kernels._backends.cuda.tuning import TABLE, Tuning

# The time of a block's matmuls, by the tuning, the input's rows, and the scheme and activations.
Timer = Callable[[Tuning, int, str, "str | None"], float]


def crossover(
    seconds: Timer, tuning: Tuning, field: str, counts: Sequence[int], *formats: str | None
) -> Tuning:
    """Sets the field to the count that loses least, if all counts up to it take the lower route."""
    losses = [0.0]
    for count in counts[1:]:
        lower, upper = (
            seconds(tuning._replace(**{field: most}), count, *formats)
            for most in (count, count - 1)
        )
        print(f"{field}: at {count} rows, {lower * 1e6:.0f} µs below and {upper * 1e6:.0f} above")
        losses.append(losses[-1] + (lower - upper) / min(lower, upper))
    return tuning._replace(**{field: counts[losses.index(min(losses))]})


def tune(seconds: Timer) -> Tuning:
    def ahead(steps: int) -> float:
        return sum(seconds(Tuning(steps_ahead=steps), rows, "nvfp4", None) for rows in (1, 16, 64))

    tuning = Tuning(steps_ahead=min((0, 1, 3, 6), key=ahead))
    tuning = crossover(seconds, tuning, "few_tokens", (8, 16, 32, 48, 64), "nvfp4", None)
    tuning = crossover(seconds, tuning, "tile_tokens", (128, 192, 256), "nvfp4", None)
    counts = 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048
    tuning = crossover(seconds, tuning, "fused_tokens", counts, "nvfp4", None)
    return crossover(seconds, tuning, "wide_tokens", (16, 32, 64, 128, 256), "fp8", "fp8")


def timer_on(device: torch.device, side: int) -> Timer:
    bench, gpu = Bench(device, side), driver.gpu_of(device)
    layers = {
        name: [(bench.packed(weight, name), count) for weight, count in bench.layers("8B")]
        for name in ("nvfp4", "fp8")
    }

    def seconds(tuning: Tuning, rows: int, name: str, activations: str | None) -> float:
        total = 0.0
        with mock.patch.object(driver, "gpu_of", return_value=gpu._replace(tuning=tuning)):
            for packed, count in layers[name]:
                x = bench.random(rows, packed[0].cols)
                total += count * bench.time(
                    partial(packed_linear, x, activations=activations), packed
                )
        return total

    return seconds


def record(name: str, tuning: Tuning) -> None:
    table = json.loads(TABLE.read_text("utf-8")) | {name: tuning._asdict()}
    TABLE.write_text(json.dumps(table, indent=2, sort_keys=True) + "\n", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help=f"change {TABLE}")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU.")
    device = torch.device("cuda", torch.cuda.current_device())
    if reason := driver.obstacle(device):
        parser.error(f"The cuda back end cannot run, because {reason}.")
    name, tuning = torch.cuda.get_device_name(device), tune(timer_on(device, FULL_SIDE))
    print(json.dumps({name: tuning._asdict()}))
    if options.write:
        record(name, tuning)


if __name__ == "__main__":
    main()
