"""Records a model of 275 GB, makes one layer of it, and checks a small model against eager."""

import time

import torch
from torch import nn

from fewbits.meta_init import init_meta_context, materialize_module


def build(width, depth):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))


def main():
    start = time.perf_counter()
    with init_meta_context():
        model = build(8192, 1024)
    size = sum(parameter.nbytes for parameter in model.parameters())
    print(f"recorded {size / 1e9:.0f} GB in {time.perf_counter() - start:.2f} s")

    start = time.perf_counter()
    last = materialize_module(model[-1], transform=lambda name, tensor: tensor.bfloat16())
    print(f"made the last layer, in {last.weight.dtype}, in {time.perf_counter() - start:.2f} s")

    with init_meta_context():
        small = build(1024, 8)
    same = torch.equal(materialize_module(small[-1]).weight, build(1024, 8)[-1].weight)
    print(f"a smaller model's last layer is equal to the eager model: {same}")


if __name__ == "__main__":
    main()
