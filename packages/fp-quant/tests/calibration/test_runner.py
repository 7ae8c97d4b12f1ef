"""Calibration by a function that runs the model."""

import copy

import pytest
import torch
from models import packed_bytes
from torch import nn

from fewbits.fp_quant import quantize_model
from fewbits.fp_quant._calibration import passes


def layers():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))


def assert_same_bytes(model, expected):
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert ours.ndim == 1 or packed_bytes(ours) == packed_bytes(theirs)


@pytest.mark.parametrize("pass_bytes", [passes.PASS_BYTES, 1])
@pytest.mark.parametrize(("takes_model", "fits"), [(False, True), (True, True), (True, False)])
def test_a_sampling_loop_gives_the_bytes_of_its_inputs(takes_model, fits, pass_bytes, monkeypatch):
    monkeypatch.setattr(passes, "PASS_BYTES", pass_bytes)
    monkeypatch.setattr(passes, "RECORDED_BYTES", 3 * 40 * 32 * 4 - (not fits))
    model, seen = layers(), []
    expected = copy.deepcopy(model)

    def denoise(network):
        x = torch.randn(40, 32)
        for _ in range(3):
            seen.append(x)
            x = x - network(x)

    runner = denoise if takes_model else lambda: denoise(model)
    report = quantize_model(model, "nvfp4", calibration=runner, progress=False)
    assert (len(seen), report.uncalibrated) == (6 if pass_bytes == 1 and not fits else 3, {})
    if not fits:
        monkeypatch.setattr(passes, "blocks_of", lambda model: {})
    quantize_model(expected, "nvfp4", calibration=seen[:3], progress=False)
    assert_same_bytes(model, expected)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.gain = layers(), 1

    def forward(self, x, cache=None):
        return self.layers(x * self.gain)


def with_a_setting(model, x, gain):
    model.gain = gain
    model(x)
    model.gain = 1


UNREPEATABLE = {
    "calls a part too": lambda model, x: (model(x), model.layers(x)),
    "changes a setting": lambda model, x: with_a_setting(model, x, 2),
    "needs a setting": lambda model, x: with_a_setting(model, x[:, :1], x),
    "passes an object": lambda model, x: model(x, cache=(row for row in x)),
}


@pytest.mark.parametrize("kind", UNREPEATABLE)
def test_calls_that_cannot_be_repeated_are_measured_as_they_happen(kind, monkeypatch):
    model, x = Stateful(), torch.randn(80, 32)
    expected, once = copy.deepcopy(model), iter([x])
    quantize_model(model, "nvfp4", calibration=lambda m: UNREPEATABLE[kind](m, next(once)))
    monkeypatch.setattr(passes, "RECORDED_BYTES", 0)
    quantize_model(expected, "nvfp4", calibration=lambda m: UNREPEATABLE[kind](m, x))
    assert_same_bytes(model, expected)


def test_a_function_may_run_only_a_part():
    model = layers()
    runner = lambda: model[2](torch.randn(9, 64))  # noqa: E731
    report = quantize_model(model, "nvfp4", calibration=runner, progress=False)
    assert report.uncalibrated == {"0.weight": "saw no token"}


def test_a_function_that_has_used_up_its_data_is_refused(monkeypatch):
    monkeypatch.setattr(passes, "PASS_BYTES", 1)
    model, batches = layers(), iter([torch.randn(9, 32)])
    with pytest.raises(ValueError, match="did not run the model"):
        quantize_model(model, "nvfp4", calibration=lambda: [*map(model[0], batches)])
    assert type(model[0].weight) is nn.Parameter
