"""Follows a model's held-out loss from training in FP8 or FP4 to a folder for serving."""

from __future__ import annotations

import argparse
import copy
import tempfile

import torch
from losses import EXAMPLE, MODELS, held_out_loss, trained
from torch import nn

from fewbits.fp_quant import quantize_model
from fewbits.fp_quant.hf import load_pretrained, save_pretrained
from fewbits.scaling_meta import revert

SCHEMES = "fp8", "nvfp4"


def losses_on_the_way(model: nn.Module, options: argparse.Namespace) -> list[float]:
    losses = [held_out_loss(model, options), held_out_loss(revert(model), options)]
    for scheme in SCHEMES:
        quantize_model(quantized := copy.deepcopy(model), scheme, share_scales=True, progress=False)
        with tempfile.TemporaryDirectory() as folder:
            save_pretrained(quantized, folder, format="compressed-tensors")
            losses.append(held_out_loss(load_pretrained(folder).to(options.device), options))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=EXAMPLE["bytes_of"], required=True, metavar="FILE")
    parser.add_argument("--model", choices=MODELS, default="mixtral")
    parser.add_argument("--recipes", nargs="+", default=["current", "nvfp4"])
    parser.add_argument("--steps", type=EXAMPLE["positive"], help="in place of the model's own")
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    options.steps = options.steps or MODELS[options.model].steps
    headings = "Recipe", "As trained", "After `revert`", *(f"Served in `{s}`" for s in SCHEMES)
    print(f"| {' | '.join(headings)} |\n" + "| --- " * len(headings) + "|")
    for recipe in options.recipes:
        losses = losses_on_the_way(trained(recipe, 0, options)[0], options)
        print(f"| `{recipe}` | {' | '.join(f'{loss:.4f}' for loss in losses)} |", flush=True)


if __name__ == "__main__":
    main()
