from functools import partial

import pytest
import torch
from torch import nn

assert_bitwise = partial(torch.testing.assert_close, rtol=0, atol=0)
# In place of the recipe fixture, which has only those of FP8.
in_fp4_too = pytest.mark.parametrize(
    "recipe", ["delayed", "current", "rowwise", "block", "mxfp8", "nvfp4", "mxfp4"]
)


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(20, 48), nn.GELU(), nn.Linear(48, 20))


def batch(step, device="cpu"):
    """Its magnitude changes from step to step, so that scales have to."""
    x = torch.randn(2, 9, 20, generator=torch.Generator().manual_seed(step))
    return (x * 2.0 ** (step * 7 % 5 - step / 4)).to(device)


def loss_of(model, step, run=None):
    parameter = next(model.parameters())
    x = batch(step, parameter.device).to(parameter.dtype)
    return ((run or model)(x).float() - x.float().sin()).square().mean()


def train(model, optimizer, steps, run=None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, run).backward()
        optimizer.step()
    return model


def scale_state(model):
    return {name: t.clone() for name, t in model.state_dict().items() if "scaling_" in name}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}
