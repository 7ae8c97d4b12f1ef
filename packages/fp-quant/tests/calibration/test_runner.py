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


@pytest.mark.parametrize("pass_bytes", [passes.PASS_BYTES, 1])
@pytest.mark.parametrize("takes_model", [False, True])
def test_a_sampling_loop_gives_the_bytes_of_whole_runs_on_its_inputs(
    takes_model, pass_bytes, monkeypatch
):
    monkeypatch.setattr(passes, "PASS_BYTES", pass_bytes)
    model, seen = layers(), []
    expected = copy.deepcopy(model)

    def denoise(network):
        x = torch.randn(40, 32)
        for _ in range(3):
            seen.append(x)
            x = x - network(x)

    runner = denoise if takes_model else lambda: denoise(model)
    report = quantize_model(model, "nvfp4", calibration=runner, progress=False)
    assert (len(seen), report.uncalibrated) == (6 if pass_bytes == 1 else 3, {})
    monkeypatch.setattr(passes, "blocks_of", lambda model: {})
    quantize_model(expected, "nvfp4", calibration=seen[:3], progress=False)
    for index in 0, 2:
        assert packed_bytes(model[index].weight) == packed_bytes(expected[index].weight)


def test_a_function_may_run_only_a_part():
    model = layers()
    runner = lambda: model[2](torch.randn(9, 64))  # noqa: E731
    report = quantize_model(model, "nvfp4", calibration=runner, progress=False)
    assert report.uncalibrated == {"0.weight": "saw no token"}


def test_a_function_that_has_used_up_its_data_is_refused(monkeypatch):
    monkeypatch.setattr(passes, "PASS_BYTES", 1)
    model, batches = layers(), iter([torch.randn(9, 32)])
    with pytest.raises(ValueError, match="did not run the model"):
        quantize_model(model, "nvfp4", calibration=lambda: [*map(model, batches)], progress=False)
    assert type(model[0].weight) is nn.Parameter
