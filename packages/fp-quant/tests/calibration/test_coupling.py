"""Rows that matter little absorb the errors of those that the rest of the block magnifies."""

import copy

import pytest
import torch
from models import packed_bytes
from torch import nn

from fewbits.fp_quant import quantize_model
from fewbits.fp_quant._calibration import coupling, solver

WIDTH = 64


class Conv1D(nn.Module):
    """transformers' layer of this name keeps its weight with the inputs first."""

    def __init__(self, nx, nf):
        super().__init__()
        self.nx, self.nf = nx, nf
        self.weight = nn.Parameter(torch.randn(nx, nf) / 8)

    def forward(self, x):
        return x @ self.weight


class Magnifier(nn.Module):
    """One direction of the first layer's outputs, mostly along four of them, weighs the most."""

    def __init__(self, gain, kind=nn.Linear):
        super().__init__()
        self.first, self.last = kind(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        direction = torch.randn(WIDTH).sign()
        direction[:4] *= 8
        self.mixing = torch.eye(WIDTH) + gain * torch.outer(direction, torch.randn(WIDTH))

    def forward(self, x):
        return x * 1e3 + self.last(self.first(x) @ self.mixing)


def calibrated(dense, x, scheme="nvfp4"):
    model = copy.deepcopy(dense)
    quantize_model(model, {"*": scheme}, calibration=x.split(100), progress=False)
    return model


@torch.no_grad()
def magnified_error(model, dense, x):
    return ((model[0].first(x) - dense[0].first(x)) @ dense[0].mixing).norm()


@pytest.mark.parametrize("kind", [nn.Linear, Conv1D])
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8"])
def test_a_magnified_direction_gets_less_of_the_error(scheme, kind, monkeypatch):
    dense, x = nn.Sequential(Magnifier(1, kind)), torch.randn(600, WIDTH)
    coupled = calibrated(dense, x[:400], scheme)
    monkeypatch.setattr(solver, "coupling_of", lambda _: None)
    alone = calibrated(dense, x[:400], scheme)
    assert magnified_error(coupled, dense, x[400:]) < 0.6 * magnified_error(alone, dense, x[400:])


def test_modes_change_nothing_and_no_gradient_is_left(grad_mode):
    with torch.inference_mode(False):
        dense, x = nn.Sequential(Magnifier(1)).requires_grad_(False), torch.randn(200, WIDTH)
        expected, model = calibrated(dense, x), copy.deepcopy(dense)
        original = model[0].first.weight
        model[0].last.bias.requires_grad_()
    quantize_model(model, "nvfp4", calibration=x.split(100), progress=False)
    assert packed_bytes(model[0].first.weight) == packed_bytes(expected[0].first.weight)
    assert not original.requires_grad
    assert original.grad is model[0].last.bias.grad is None


def test_a_block_without_a_gradient_is_calibrated_all_the_same():
    dense, x = nn.Sequential(Magnifier(1)), torch.randn(200, WIDTH)
    dense[0].first.register_forward_hook(lambda *args: torch.from_numpy(args[2].numpy()))
    assert not quantize_model(dense, "nvfp4", calibration=[x], progress=False).uncalibrated


@pytest.mark.parametrize(("heavy", "probes"), [(1, 1), (30, 2)])
def test_rows_whose_effects_are_unrelated_are_not_coupled(heavy, probes):
    seeds, sizes = [], torch.ones(WIDTH).index_fill_(0, torch.arange(4), heavy)

    def effects_of(seed):
        seeds.append(seed)
        return torch.randn(2, WIDTH).repeat(8, 1) * sizes

    assert coupling.coupling_of(effects_of) is None
    assert seeds == [*range(probes)]


@pytest.mark.parametrize("related", [2, 12])
@pytest.mark.parametrize("later", [None, torch.randn])
def test_a_relation_that_the_held_out_probes_do_not_confirm_is_dropped(related, later):
    direction = torch.randn(WIDTH).sign().index_fill_(0, torch.arange(4), 30)

    def effects_of(seed, related=related):
        if seed < related:
            return torch.randn(16, 1) * direction
        return later and later(16, WIDTH) * direction

    assert coupling.coupling_of(lambda seed: effects_of(seed, 16)) is not None
    assert coupling.coupling_of(effects_of) is None


def test_a_lack_of_memory_in_the_backward_pass_is_an_error():
    def starve(module, args, output):
        if output.requires_grad:
            output.register_hook(lambda _: torch.empty(1 << 60, dtype=torch.uint8))

    dense = nn.Sequential(Magnifier(1))
    with dense[0].last.register_forward_hook(starve), pytest.raises(MemoryError):
        quantize_model(dense, "nvfp4", calibration=[torch.randn(9, WIDTH)], progress=False)


def test_a_model_made_in_inference_mode_is_calibrated_all_the_same():
    with torch.inference_mode():
        dense, x = nn.Sequential(Magnifier(1)), torch.randn(200, WIDTH)
        assert not quantize_model(dense, "nvfp4", calibration=[x], progress=False).uncalibrated
