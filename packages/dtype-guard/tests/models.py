"""A small model, and ways to copy one. The stored fixtures name none of this."""

import copy
import io
import pickle

import torch
from torch import nn

COMPILES_SUBCLASSES = torch.__version__ >= "2.8"
GRAPH_BREAKS = "torch 2.7 breaks the graph at any plain tensor subclass"
FREQUENCIES = 1 / 100_000 ** (torch.arange(0, 64, 2) / 64)


class Rotary(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.register_buffer("inv_freq", wrap(FREQUENCIES.clone()))
        self.scale = nn.Parameter(wrap(torch.full((32,), 1.001)))

    def forward(self, positions):
        return (positions[:, None] * self.inv_freq).cos() * self.scale


class Model(nn.Module):
    def __init__(self, wrap=lambda tensor: tensor):
        super().__init__()
        self.rotary = Rotary(wrap)
        self.linear = nn.Linear(32, 4)
        self.register_buffer("steps", torch.tensor([2**40 + 1]))

    def forward(self, positions):
        return self.linear(self.rotary(positions).to(self.linear.weight.dtype))


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.detach().cpu(), expected.detach().cpu())


def assert_intact(model):
    assert_same(model.rotary.inv_freq, FREQUENCIES)
    assert_same(model.rotary.scale, torch.full((32,), 1.001))


def saved_and_loaded(value, *, weights_only=False):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


COPIERS = [copy.deepcopy, pickled, saved_and_loaded]
