"""How the CPU time of each call that walks a model grows with its layers. Prints a Markdown table.

Ten times the layers should take about ten times as long. Where a call takes patterns, it gets one
for each layer.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import io
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed.fsdp  # audit does more once this is imported
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fewbits import dtype_guard, fp_quant, meta_init, rng_tracker, scaling_meta

WIDTH = 32
Work = Callable[[], object]
# A case prepares a new model, may use a file, and returns the work to measure.
Case = Callable[["Model", Path], Work]


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, WIDTH)
        self.down = nn.Linear(WIDTH, WIDTH)
        self.drop = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.drop(self.down(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.depth = depth
        self.layers = nn.ModuleList(Layer() for _ in range(depth))

    def each(self, part: str) -> list[str]:
        return [f"layers.{index}.{part}" for index in range(self.depth)]

    def forward(self, x: Tensor, recompute: bool = False) -> Tensor:
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if recompute else layer(x)
        return x


def step(model: Model, optimizer: torch.optim.Optimizer | None = None, **options: bool) -> None:
    with rng_tracker.dropout_step(0, range(2)):
        model(torch.ones(2, WIDTH), **options).sum().backward()
    if optimizer is not None:
        optimizer.step()


def second(work: Work) -> Work:
    work()
    return work


def deferred(depth: int) -> Model:
    with meta_init.init_meta_context():
        return Model(depth)


def from_checkpoint(model: Model, path: Path) -> Work:
    save_file(model.state_dict(), path)
    return partial(meta_init.materialize_module, deferred(model.depth), checkpoint=path)


def keyed(model: Model) -> Model:
    rng_tracker.key_dropout(model, 0)
    return model


def guarded(model: Model) -> Model:
    return dtype_guard.guard(model, "norm")


def built_in_bf16(depth: int) -> None:
    with dtype_guard.init_on_device_and_dtype("cpu", torch.bfloat16):
        Model(depth)


def converted(model: Model) -> Model:
    return scaling_meta.convert(model, "delayed")


def quantized(model: Model) -> Model:
    fp_quant.quantize_model(model, "nvfp4")
    return model


def loading(model: Model, path: Path) -> Work:
    fresh = Model(model.depth)
    fp_quant.save(quantized(model), path)
    return partial(fp_quant.load, fresh, path)


CASES: dict[str, dict[str, Case]] = {
    "fp-quant": {
        "`quantize_model`, a mapping": lambda m, _: partial(
            fp_quant.quantize_model, m, dict.fromkeys(m.each("up"), "nvfp4")
        ),
        "`quantize_model`, `skip`": lambda m, _: partial(
            fp_quant.quantize_model, m, "nvfp4", skip=m.each("up")
        ),
        "`save`": lambda m, path: partial(fp_quant.save, quantized(m), path),
        "`load`": loading,
        "`dequantize_model`": lambda m, _: partial(fp_quant.dequantize_model, quantized(m)),
    },
    "scaling-meta": {
        "`convert`, `skip`": lambda m, _: partial(
            scaling_meta.convert, m, "delayed", skip=m.each("up")
        ),
        "`initialize` at O2, `skip`": lambda m, _: partial(
            scaling_meta.initialize, m, None, "O2", skip=m.each("up")
        ),
        "`revert`": lambda m, _: partial(scaling_meta.revert, converted(m)),
        "`report`": lambda m, _: partial(scaling_meta.report, converted(m)),
        "`state_dict`": lambda m, _: converted(m).state_dict,
        "A cast": lambda m, _: converted(m).bfloat16,
        "The first step at O2": lambda m, _: partial(step, *scaling_meta.initialize(m, None, "O2")),
        "A later step at O2": lambda m, _: second(
            partial(step, *scaling_meta.initialize(m, None, "O2"))
        ),
    },
    "meta-init": {
        "Deferred building": lambda m, _: partial(deferred, m.depth),
        "`is_on_meta_device`": lambda m, _: partial(meta_init.is_on_meta_device, m),
        "`materialize_module`": lambda m, _: partial(
            meta_init.materialize_module, deferred(m.depth)
        ),
        "`materialize_module`, a checkpoint": from_checkpoint,
    },
    "rng-tracker": {
        "`init_model`, `skip`": lambda m, _: partial(
            rng_tracker.init_model, m, 0, skip=m.each("up")
        ),
        "`key_dropout`, `skip`": lambda m, _: partial(
            rng_tracker.key_dropout, m, 0, skip=m.each("drop")
        ),
        "`key_dropout`, `sharded`": lambda m, _: partial(
            rng_tracker.key_dropout, m, 0, sharded={name: {} for name in m.each("dr*")}
        ),
        "The first step": lambda m, _: partial(step, keyed(m)),
        "A later step, checkpointed": lambda m, _: second(partial(step, keyed(m), recompute=True)),
    },
    "dtype-guard": {
        "`guard`": lambda m, _: partial(dtype_guard.guard, m, *m.each("norm.*")),
        "A cast": lambda m, _: guarded(m).bfloat16,
        "`audit`": lambda m, _: partial(dtype_guard.audit, guarded(m)),
        "`init_on_device_and_dtype`": lambda m, _: partial(built_in_bf16, m.depth),
    },
}


def seconds(case: Case, depth: int) -> float:
    progress_bars = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(progress_bars):
        work = case(Model(depth), Path(folder) / "model.safetensors")
        # A full collection visits all of torch, and would land on one case or another by chance.
        gc.disable()
        try:
            start = time.process_time()
            work()
            return time.process_time() - start
        finally:
            gc.enable()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs=2, default=[100, 1000], metavar=("FEW", "MANY"))
    parser.add_argument("--repeats", type=int, default=3, help="the fastest counts")
    parser.add_argument("--packages", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    if min(*options.layers, options.repeats) < 1:
        parser.error("--layers and --repeats must be positive")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print("| Package | Work | {:,} layers | {:,} layers | Ratio |".format(*options.layers))
    print("| --- | --- | --- | --- | --- |")
    for package in options.packages:
        for name, case in CASES[package].items():
            seconds(case, 2)  # pays for lazy imports
            few, many = (
                min(seconds(case, depth) for _ in range(options.repeats))
                for depth in options.layers
            )
            times = f"{few * 1e3:,.0f} ms | {many * 1e3:,.0f} ms"
            print(f"| {package} | {name} | {times} | {many / few:.1f}× |", flush=True)  # noqa: RUF001


if __name__ == "__main__":
    main()
