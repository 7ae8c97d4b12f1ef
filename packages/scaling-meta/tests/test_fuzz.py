"""A damaged state is refused quickly and changes nothing, or it loads and training goes on."""

import copy

import torch
from damage import damaged_objects
from fuzzing import fuzz, refused
from support import assert_bitwise, scale_state
from torch import nn

from fewbits.scaling_meta import AdamW, convert


def stepped(kind, steps):
    layer = nn.Linear(4, 2)
    optimizer = kind(layer.parameters())
    for parameter in layer.parameters():
        parameter.grad = torch.ones_like(parameter)
    for _ in range(steps):
        optimizer.step()
    return layer, optimizer


def test_a_damaged_optimizer_state():
    states = [stepped(kind, 2)[1].state_dict() for kind in (AdamW, torch.optim.AdamW)]

    def check(case):
        state = damaged_objects(case, case.random.choice(states))
        _, optimizer = stepped(AdamW, 1)
        before = copy.deepcopy(optimizer.state_dict())
        message = "^AdamW: |^loaded state dict"  # the second is torch's
        if refused(lambda: optimizer.load_state_dict(state), message, (ValueError, TypeError)):
            assert_bitwise(optimizer.state_dict(), before)
        else:
            optimizer.step()

    fuzz(check, 200)


def with_history(amax):
    layer = convert(nn.Linear(4, 2), "delayed", window_size=3)
    for meta in layer.scaling_metas.values():
        meta.observe(amax)
    meta.update()
    return layer


def test_damaged_scales():
    valid = scale_state(with_history(3.0))

    def check(case):
        state = {str(name): value for name, value in damaged_objects(case, valid).items()}
        layer = with_history(100.0)
        before = scale_state(layer)
        if refused(lambda: layer.load_state_dict(state, strict=False), "scal", RuntimeError):
            assert_bitwise(scale_state(layer), before)
            return
        with torch.no_grad():
            assert layer(torch.ones(1, 4)).isfinite().all()
        for meta in layer.scaling_metas.values():
            meta.observe(1.0)
            meta.update()
            assert 0 < meta.scale < torch.inf

    fuzz(check, 150)
