from pathlib import Path

import torch
from support import assert_bitwise
from torch import nn

from fewbits.kernels import adamw_moment
from fewbits.scaling_meta import AdamW, convert

FIXTURE = Path(__file__).parent / "fixtures" / "training-v1.pt"


def start():
    layer = convert(nn.Linear(4, 2, bias=False), "delayed", window_size=3)
    return layer, AdamW(layer.parameters(), seed=5)


def step(layer, optimizer, size):
    """Every product is exact, so that no machine's order of summing matters."""
    optimizer.zero_grad()
    layer(torch.tensor([[1.0, -2, 0.5, 0]]) * size).backward(torch.tensor([[1.0, 0.25]]))
    optimizer.step()


def test_version_1_opens_and_carries_on_as_it_did():
    stored, (layer, optimizer) = torch.load(FIXTURE, weights_only=True), start()
    layer.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    assert layer.scaling_metas["input"].amax.tolist() == [2, 8, 0]
    state = optimizer.state[layer.weight]
    moment = adamw_moment(state["exp_avg_codes"], state["exp_avg_sq"])
    torch.testing.assert_close(moment[0], 0.46 * torch.tensor([1, -2, 0.5, 0]), rtol=0.2, atol=0)
    for size in 2, 1:
        step(layer, optimizer, size)
    assert_bitwise(layer.state_dict(), stored["two_steps_later"])


def fp4_gradient(layer):
    """Each sum has one term, so that no machine's order of summing matters."""
    x = torch.ones(4, 32, requires_grad=True)
    layer(x).backward(torch.arange(128).view(4, 32) / 7)
    return x.grad


def test_version_1_of_the_fp4_step_opens_and_draws_the_noise_that_it_did():
    stored = torch.load(FIXTURE.with_name("fp4-v1.pt"), weights_only=True)
    model = convert(nn.Sequential(nn.Identity(), nn.Linear(32, 32, bias=False)), "mxfp4", seed=5)
    model.load_state_dict(stored["model"])
    assert model[1].scaling_step == 3
    assert_bitwise(fp4_gradient(model), stored["next_gradient"])
