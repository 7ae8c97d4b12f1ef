"""Times the forward and backward pass of transformers' experts, in fp32 and under each recipe."""

from __future__ import annotations

import argparse
import copy
from typing import Any, NamedTuple

import torch
from run import Work, keep_freed_memory, race
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from fewbits.scaling_meta import convert

IMPLEMENTATIONS = "eager", "grouped_mm"


class Shape(NamedTuple):
    experts: int
    chosen: int
    width: int
    inner: int
    tokens: int


SHAPES = Shape(8, 2, 1024, 1024, 4096), Shape(32, 4, 512, 256, 2048), Shape(8, 2, 128, 192, 1024)


def steps_of(shape: Shape, recipes: list[str], device: torch.device) -> dict[str, Work]:
    """All of them have the same weights, tokens and routing."""
    sizes = {"hidden_size": shape.width, "intermediate_size": shape.inner}
    plain = MixtralExperts(MixtralConfig(num_local_experts=shape.experts, **sizes)).to(device)
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    x, grad = torch.randn(2, shape.tokens, shape.width, device=device)
    weights, choices = torch.rand(shape.tokens, shape.experts, device=device).topk(shape.chosen)

    def step_of(module: Any) -> Work:
        def step() -> None:
            inputs = x.detach().requires_grad_(), weights.detach().requires_grad_()
            out = module(inputs[0], choices, inputs[1])
            torch.autograd.grad(out, [*inputs, *module.parameters()], grad)

        return step

    modules = {name: copy.deepcopy(plain) for name in (*IMPLEMENTATIONS, *recipes)}
    for name in IMPLEMENTATIONS:
        modules[name].config._experts_implementation = name
    for recipe in recipes:
        convert(modules[recipe], recipe)
    return {name: step_of(module) for name, module in modules.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--recipes", nargs="+", default=["current", "block", "nvfp4"])
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    keep_freed_memory()
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}\n")
    headings = "Experts", "Width", "Inner", "Tokens", "fp32", *(f"`{r}`" for r in options.recipes)
    print(f"| {' | '.join(headings)} |\n" + "| --- " * len(headings) + "|")
    for shape in SHAPES:
        steps = steps_of(shape, options.recipes, options.device)
        times = race(steps, options.rounds, options.device)
        fastest = min(times[name] for name in IMPLEMENTATIONS)
        ratios = (f"{times[recipe] / fastest:.2f}x" for recipe in options.recipes)
        cells = f"{shape.chosen} of {shape.experts}", *shape[2:], f"{fastest:.0f} ms", *ratios
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
