"""Trains a small model on the bytes of a text under each recipe, and compares the losses.

Each finished run is kept in the output folder, so the same command carries on after a stop.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import math
import runpy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from matplotlib.figure import Figure
from torch import Tensor, nn

from fewbits.scaling_meta import FP4Recipe, convert

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train.py"))
BASELINE, LENGTH, BATCH = "fp32", 64, 16
CONTROL = "fp32-perturbed"  # its first weights are rounded to bf16, so its gap is only noise
SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "use_cache": False,
}
PARTS = "square_weights", "stochastic_rounding", "hadamard"


class Model(NamedTuple):
    config: Callable[[], Any]
    panels: dict[str, tuple[str, ...]]  # the recipes in each panel of the plot
    steps: int = 300
    learning_rate: float = 3e-3
    held_out_windows: int | None = 512  # None for all
    balancing: float = 0.0  # the weight of the routers' load-balancing loss

    @property
    def recipes(self) -> list[str]:
        return list(dict.fromkeys(name for panel in self.panels.values() for name in panel))


MODELS = {
    "llama": Model(
        lambda: transformers.LlamaConfig(**SIZES, intermediate_size=384),
        {
            "Formats": ("current", "nvfp4", "mxfp4"),
            "nvfp4 without each part": (
                "nvfp4",
                *(str(FP4Recipe("nvfp4", **{part: False})) for part in PARTS),
            ),
        },
    ),
    "mixtral": Model(
        lambda: transformers.MixtralConfig(
            **SIZES, intermediate_size=192, num_local_experts=8, output_router_logits=True
        ),
        {"Formats": ("current", "block", "nvfp4", CONTROL)},
        steps=800,
        learning_rate=1e-3,
        held_out_windows=None,
        balancing=0.01,
    ),
}


class Run(NamedTuple):
    curve: list[float]  # the training loss of each step
    loss: float  # on the last tenth of the text, which is held out
    step_seconds: float  # the median


def losses_of(model: nn.Module, windows: Tensor) -> tuple[Tensor, Tensor | float]:
    """The cross entropy, and the load-balancing loss if the model has routers."""
    out = model(windows[:, :-1].long())
    loss = F.cross_entropy(out.logits.flatten(0, 1), windows[:, 1:].flatten().long())
    return loss, out.get("aux_loss", 0.0)


def seen_and_held_out(options: argparse.Namespace) -> tuple[Tensor, ...]:
    return options.text.to(options.device).tensor_split([len(options.text) * 9 // 10])


def trained(
    recipe: str, seed: int, options: argparse.Namespace
) -> tuple[nn.Module, list[float], float]:
    """A seed gives every recipe the same first weights and the same batches."""
    seen, steps, setting = seen_and_held_out(options)[0], options.steps, MODELS[options.model]
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(setting.config())
    model.to(options.device)
    if recipe == CONTROL:
        for parameter in model.parameters():
            parameter.data.copy_(parameter.data.bfloat16())
    elif recipe != BASELINE:
        convert(model, recipe, skip="lm_head", seed=seed)
    optimizer = torch.optim.AdamW(
        model.parameters(), setting.learning_rate, (0.9, 0.95), weight_decay=0.1, fused=True
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * steps), 1 - step / steps)
    )
    windows, curve, seconds = seen.unfold(0, LENGTH + 1, 1), [], []
    for starts in torch.randint(len(windows), (steps, BATCH)):
        before = time.process_time()
        optimizer.zero_grad()
        loss, imbalance = losses_of(model, windows[starts])
        (loss + setting.balancing * imbalance).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        curve.append(loss.item())
        seconds.append(time.process_time() - before)
    return model, curve, statistics.median(seconds)


def held_out_loss(model: nn.Module, options: argparse.Namespace) -> float:
    count = MODELS[options.model].held_out_windows
    tests = seen_and_held_out(options)[1].unfold(0, LENGTH + 1, LENGTH)[:count]
    model.eval()
    with torch.no_grad():
        total = sum(losses_of(model, part)[0].item() * len(part) for part in tests.split(BATCH))
    return total / len(tests)


def kept_or_trained(recipe: str, seed: int, options: argparse.Namespace) -> Run:
    text = hashlib.sha256(options.text.numpy()).hexdigest()[:8]
    name = f"{options.model}-{text}-{options.device.type}-{options.steps}-{recipe}-{seed}.json"
    if not (path := options.out / name).exists():
        model, curve, seconds = trained(recipe, seed, options)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(Run(curve, held_out_loss(model, options), seconds)))
        partial.replace(path)
    return Run(*json.loads(path.read_text()))


def print_table(runs: dict[str, list[Run]]) -> None:
    print("| Recipe | Validation loss | Against fp32 | Each seed | CPU time of a step |")
    print("| --- " * 5 + "|")
    for recipe, seeds in runs.items():
        pairs = list(zip(seeds, runs[BASELINE], strict=True))
        gaps = [run.loss / baseline.loss - 1 for run, baseline in pairs]
        cells = (
            recipe,
            f"{statistics.mean(run.loss for run in seeds):.4f}",
            f"{statistics.mean(gaps):+.2%}",
            ", ".join(f"{gap:+.2%}" for gap in gaps),
            f"{1e3 * statistics.median(run.step_seconds for run in seeds):.0f} ms",
        )
        print(f"| {' | '.join(cells)} |")


def plot(runs: dict[str, list[Run]], options: argparse.Namespace) -> None:
    """The mean over the seeds: the loss above, and its distance from the baseline's below."""
    panels, span = MODELS[options.model].panels, math.ceil(options.steps / 12)
    steps = range(span, options.steps + 1)
    curves = {
        recipe: torch.tensor([run.curve for run in seeds]).mean(0).unfold(0, span, 1).mean(1)
        for recipe, seeds in runs.items()
    }
    figure = Figure(figsize=(5 * len(panels), 6), layout="constrained")
    grid = figure.subplots(2, len(panels), sharex=True, sharey="row", squeeze=False)
    for (title, recipes), (above, below) in zip(panels.items(), grid.T, strict=True):
        for recipe in filter(curves.__contains__, (BASELINE, *recipes)):
            style = {"color": f"C{list(curves).index(recipe)}", "linewidth": 1}
            above.plot(steps, curves[recipe], label=recipe, **style)
            below.plot(steps, 100 * (curves[recipe] / curves[BASELINE] - 1), **style)
        above.set(title=title, ylim=(None, 1.4 * curves[BASELINE][-1].item()))
        above.legend()
        below.set(xlabel="step")
    grid[0, 0].set(ylabel="training loss, nats a byte")
    grid[1, 0].set(ylabel="% above fp32")
    figure.savefig(options.out / f"{options.model}-losses.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=EXAMPLE["bytes_of"], required=True, metavar="FILE")
    parser.add_argument("--model", choices=MODELS, default="llama")
    parser.add_argument("--recipes", nargs="+", help="to compare with fp32 in place of the usual")
    parser.add_argument("--steps", type=EXAMPLE["positive"], help="in place of the model's own")
    parser.add_argument("--seeds", type=EXAMPLE["positive"], default=3)
    parser.add_argument("--out", type=Path, default="build/losses", metavar="FOLDER")
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    options.steps = options.steps or MODELS[options.model].steps
    recipes = [BASELINE, *(options.recipes or MODELS[options.model].recipes)]
    runs: dict[str, list[Run]] = {recipe: [] for recipe in recipes}
    try:
        for recipe in runs.keys() - {BASELINE, CONTROL}:
            convert(nn.Linear(1, 1), recipe)
        options.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for seed in range(options.seeds):
        for recipe, seeds in runs.items():
            seeds.append(kept_or_trained(recipe, seed, options))
            print(f"{recipe}, seed {seed}: {seeds[-1].loss:.4f}", flush=True)
    print_table(runs)
    plot(runs, options)


if __name__ == "__main__":
    main()
