"""Measures scaling-meta beside torch and torchao, on the CPU or a GPU, against its targets."""

from __future__ import annotations

import argparse
import copy
import ctypes
import importlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewbits.kernels import Scheme, cast_fp4
from fewbits.scaling_meta import AdamW, ModelState, convert, report

RECIPES = "delayed", "current", "rowwise", "block", "mxfp8"
FP4_RECIPES = "nvfp4", "mxfp4"
TORCHAO_RECIPES = "tensorwise", "rowwise"
Work = Callable[[], Any]


def race(contenders: dict[str, Work], rounds: int, device: torch.device) -> dict[str, float]:
    """Median milliseconds. Contenders take turns, so that a noisy moment hits them all."""
    on_gpu = device.type == "cuda"
    repeats, samples = 10 if on_gpu else 1, {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name, work in contenders.items():
            if turn > 2 and samples[name][1] > 1000:
                continue
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            if on_gpu:
                torch.cuda.synchronize(device)
            samples[name].append(1e3 * (time.perf_counter() - start) / repeats)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def keep_freed_memory() -> None:
    """Otherwise page faults on fresh tensors would dominate every contender."""
    if sys.platform == "linux":
        for parameter, value in (-1, 2**31 - 1), (-4, 0):  # M_TRIM_THRESHOLD, M_MMAP_MAX
            ctypes.CDLL(None).mallopt(parameter, value)


def show(work: str, value: str, ratio: str = "", target: str = "", met: bool | None = None) -> None:
    verdict = "" if met is None else "met" if met else "**missed**"
    print(f"| {work} | {value} | {ratio} | {target} | {verdict} |", flush=True)


def with_torchao(model: nn.Module, recipe: str, emulate: bool) -> nn.Module:
    float8 = importlib.import_module("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    object.__setattr__(config, "emulate", emulate)
    return float8.convert_to_float8_training(copy.deepcopy(model), config=config)


def step_of(model: Any, x: Tensor) -> Work:
    x, grad = x.clone().requires_grad_(), torch.randn_like(x)

    def step() -> None:
        model.zero_grad()
        x.grad = None
        model(x).backward(grad)

    return step


def cpu_training(options: argparse.Namespace) -> None:
    width = options.width
    model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
    x = torch.randn(2 * width, width)
    plain = {"fp32": torch.float32, "bf16": torch.bfloat16}
    # Without bf16 arithmetic, a whole step in bf16 takes many seconds.
    trials = {n: step_of(copy.deepcopy(model).to(d), x[:256].to(d)) for n, d in plain.items()}
    faster = min((times := race(trials, 2, x.device)), key=times.__getitem__)
    model, x = model.to(plain[faster]), x.to(plain[faster])
    steps = {faster: step_of(model, x)}
    steps |= {recipe: step_of(convert(copy.deepcopy(model), recipe), x) for recipe in RECIPES}
    for name in TORCHAO_RECIPES if options.torchao else ():
        steps[f"torchao {name}"] = step_of(with_torchao(model, name, emulate=True), x)
        steps[f"torchao {name}, compiled"] = step_of(
            torch.compile(with_torchao(model, name, emulate=True)), x
        )
    times = race(steps, options.rounds, x.device)
    for name in (name for name in times if name not in RECIPES):
        show(
            f"Step, {name}", f"{times[name]:.0f} ms", f"{times[name] / times[faster]:.2f}x {faster}"
        )
    peers = [time for name, time in times.items() if name.startswith("torchao")]
    for name in RECIPES:
        ratio = times[name] / times[faster]
        show(
            f"Step, {name}", f"{times[name]:.0f} ms", f"{ratio:.2f}x {faster}", "1.5x", ratio <= 1.5
        )
        if peers:
            added = times[name] - times[faster]
            share = added / (min(peers) - times[faster])
            show(
                "... which adds",
                f"{added:.0f} ms",
                f"{share:.2f} of torchao's least",
                "0.5",
                share <= 0.5,
            )


class LlamaBlock(nn.Module):
    """Proportioned as a 70B Llama's, without the rotary embedding."""

    def __init__(self, width: int, **place: Any) -> None:
        super().__init__()
        wide, keys = 7 * width // 2, width // 8
        sizes = [(width, n) for n in (width, keys, keys, width, wide, wide)] + [(wide, width)]
        self.layers = nn.ModuleList(nn.Linear(*size, bias=False, **place) for size in sizes)

    def forward(self, x: Tensor) -> Tensor:
        *projections, output, gate, up, down = self.layers
        y, head_dim = F.rms_norm(x, x.shape[-1:]), x.shape[-1] // 64
        heads = (layer(y).unflatten(-1, (-1, head_dim)).transpose(1, 2) for layer in projections)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + output(mixed.transpose(1, 2).flatten(2))
        y = F.rms_norm(x, x.shape[-1:])
        return x + down(F.silu(gate(y)) * up(y))


def gpu_block(options: argparse.Namespace, place: dict[str, Any]) -> None:
    """Each recipe races bf16 by itself, so that only two blocks are in memory."""
    block = LlamaBlock(options.width, **place)
    x = torch.randn(4, options.width // 4, options.width, **place)
    for name in RECIPES:
        steps = {"bf16": step_of(block, x), name: step_of(convert(copy.deepcopy(block), name), x)}
        times = race(steps, 1, options.device)
        ratio = times["bf16"] / times[name]
        speed, met = f"{ratio:.2f}x as fast as bf16", ratio >= 1.3 if x.is_cuda else None
        show(f"Llama block, {name}", f"{times[name]:.1f} ms", speed, "1.3x", met)


def fp4_training(options: argparse.Namespace) -> None:
    """The narrow model shows what a layer costs whatever its size."""
    for width in options.width, max(options.width // 4, 1):
        model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        model, x = model.to(options.device), torch.randn(2 * width, width, device=options.device)
        steps = {
            recipe: step_of(convert(copy.deepcopy(model), recipe), x) for recipe in FP4_RECIPES
        }
        times = race({"fp32": step_of(model, x)} | steps, options.rounds, x.device)
        for name, spent in times.items():
            ratio = spent / times["fp32"]
            target = ("1.4x", ratio <= 1.4) if name == "nvfp4" and x.is_cpu else ()
            show(f"Step at width {width}, {name}", f"{spent:.1f} ms", f"{ratio:.2f}x fp32", *target)
    if options.torchao:
        peer = importlib.import_module("torchao.prototype.mx_formats.nvfp4_tensor").nvfp4_quantize
        x = torch.randn(2 * options.width, options.width, device=options.device)
        casts = {
            "ours": lambda: cast_fp4(x, Scheme.parse("nvfp4")),
            "torchao": lambda: peer(x, 16, x.abs().max() / 2688),
        }
        ours, theirs = race(casts, options.rounds, x.device).values()
        show("Cast to nvfp4", f"{ours:.1f} ms", f"{theirs / ours:.1f}x as fast as eager torchao")


def gpu_training(options: argparse.Namespace) -> None:
    place = {"device": options.device, "dtype": torch.bfloat16}
    layer = nn.Sequential(nn.Linear(options.width, options.width, bias=False, **place))
    x = torch.randn(2 * options.width, options.width, **place)
    ours = {recipe: convert(copy.deepcopy(layer), recipe) for recipe in RECIPES}
    steps = {name: step_of(model, x) for name, model in ({"bf16": layer} | ours).items()}
    paths = {recipe: report(model).paths["0"] for recipe, model in ours.items()}
    for name in TORCHAO_RECIPES if options.torchao and "tensor cores" in paths["current"] else ():
        steps[name + " torchao"] = step_of(torch.compile(with_torchao(layer, name, False)), x)
    times = race(steps, options.rounds, options.device)
    show("Layer, bf16", f"{times['bf16']:.2f} ms")
    for name in RECIPES:
        ratio = times["bf16"] / times[name]
        met = ratio >= 1.3 if x.is_cuda else None
        show(
            f"Layer, {name} ({paths[name]})",
            f"{times[name]:.2f} ms",
            f"{ratio:.2f}x as fast as bf16",
            "1.3x",
            met,
        )
    for name, peer in ("current", "tensorwise torchao"), ("rowwise", "rowwise torchao"):
        if peer in times:
            ratio = times[peer] / times[name]
            show(
                f"Layer, {peer}, compiled",
                f"{times[peer]:.2f} ms",
                f"{ratio:.2f}x ours",
                "1x",
                ratio > 1,
            )
        else:
            show(f"Layer, {peer}", "not measured: needs torchao and FP8 tensor cores")
    gpu_block(options, place)


def optimizer_step(options: argparse.Namespace) -> None:
    makers: dict[str, Any] = {"ours": AdamW, "fused": lambda p: torch.optim.AdamW(p, fused=True)}
    side = min(4 * options.width, 8192)
    for count, shape, target in (1000, (256,), 1), (1000, (64, 64), 1), (1, (side, side), 1.25):
        if count == 1 and options.torchao:
            makers["torchao"] = importlib.import_module("torchao.optim").AdamWFp8
        optimizers = {}
        for name, make in makers.items():
            params = [nn.Parameter(torch.randn(shape, device=options.device)) for _ in range(count)]
            for param in params:
                param.grad = torch.randn_like(param)
            optimizers[name] = make(params)
        steps = {name: optimizer.step for name, optimizer in optimizers.items()}
        times = race(steps, options.rounds, options.device)
        ratio = times["ours"] / times["fused"]
        show(
            f"AdamW, {count:,} of {params[0].numel():,} values",
            f"{times['ours']:.1f} ms",
            f"{ratio:.2f}x torch's fused",
            f"{target}x",
            ratio <= target,
        )
    if options.torchao:
        ratio = times["torchao"] / times["ours"]
        show(
            "torchao's AdamWFp8",
            f"{times['torchao']:.1f} ms",
            f"{ratio:.1f}x ours",
            "4x",
            ratio >= 4,
        )
    size = sum(t.nbytes for state in optimizers["ours"].state.values() for t in state.values())
    show("AdamW's state", f"{size / side**2:.2f} bytes", "", "3.1", size / side**2 <= 3.1)


def saved_activations(options: argparse.Namespace) -> None:
    place = {"device": options.device, "dtype": torch.bfloat16}
    x = torch.randn(2 * options.width, options.width, **place, requires_grad=True)
    for recipe in *RECIPES, *FP4_RECIPES:
        layer, saved = convert(nn.Linear(options.width, options.width, **place), recipe), []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
            layer(x)
        share = sum(t.nbytes for t in saved if t.data_ptr() != layer.weight.data_ptr()) / x.nbytes
        target = 0.3 if recipe in FP4_RECIPES else 0.55
        show(f"Saved, {recipe}", "", f"{share:.1%} of bf16", f"{target:.0%}", share <= target)


def scale_update(options: argparse.Namespace) -> None:
    model = convert(nn.Sequential(*(nn.Linear(2, 2) for _ in range(1000))), "delayed")
    state = ModelState.of(model.to(options.device))
    for layer in model:
        for meta in layer.scaling_metas.values():
            meta.observe(1.0)
    # It has no branch, so its time does not depend on what was observed.
    spent = race({"update": state.update}, 200, options.device)["update"]
    show("Scales of 1,000 layers", f"{spent:.2f} ms", "", "1 ms", spent < 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--width", type=int, help="1024 on the CPU, and 8192 on a GPU")
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--rehearse", action="store_true", help="run the GPU's steps on the CPU")
    parser.add_argument("--no-torchao", dest="torchao", action="store_false")
    parser.add_argument("--optimizer", action="store_true", help="measure only AdamW")
    parser.add_argument("--fp4", action="store_true", help="measure only the steps in FP4")
    options = parser.parse_args()
    on_gpu = options.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU.")
    options.width = options.width or (8192 if on_gpu else 1024)
    options.torchao &= importlib.util.find_spec("torchao") is not None
    keep_freed_memory()
    name = (
        torch.cuda.get_device_name(options.device)
        if on_gpu
        else f"{torch.get_num_threads()} threads"
    )
    print(f"{name}, torch {torch.__version__}, width {options.width}\n")
    print("| Work | Measured | Ratio | Target | |\n" + "| --- " * 5 + "|")
    if options.optimizer:
        return optimizer_step(options)
    if options.fp4:
        return fp4_training(options)
    (gpu_training if on_gpu or options.rehearse else cpu_training)(options)
    for measure in fp4_training, optimizer_step, saved_activations, scale_update:
        measure(options)


if __name__ == "__main__":
    main()
