"""Whole objects that the first release pickled keep working. The fixture is never rewritten."""

from pathlib import Path

import pytest
import torch
from torch import nn

from fewbits.kernels import Key, Scheme
from fewbits.rng_tracker import dropout_step, key_dropout
from fewbits.scaling_meta import revert

FIXTURE = Path(__file__).parent / "fixtures" / "objects-v1.pt"


@pytest.fixture
def stored():
    return torch.load(FIXTURE, weights_only=False)


def test_a_key_and_a_scheme_open(stored):
    assert stored["key"] == Key((1, 2))
    assert stored["scheme"] == Scheme.parse("nvfp4")


def test_a_converted_model_carries_on_from_its_history(stored):
    model = stored["converted"]
    output = model(torch.tensor([[4.0, -2, 0, 1]]))
    output.sum().backward()
    assert output.tolist() == [[1.5, 1.5]]
    assert model[0].scaling_metas["input"].amax.tolist() == [4, 8, 0]
    assert type(revert(model)[0]) is nn.Linear


def test_a_keyed_model_drops_what_a_new_one_does(stored):
    new, masks = nn.Sequential(nn.Dropout(0.5)), []
    key_dropout(new, seed=7)
    for model in stored["keyed"], new:
        with dropout_step(3, samples=[5, 6]):
            masks.append(model(torch.ones(2, 64)))
    assert torch.equal(*masks)


def test_a_tracker_carries_on_with_its_stream(stored):
    with stored["tracker"].fork("stream"):
        drawn = torch.rand(3)
    assert torch.equal(drawn, torch.rand(5, generator=torch.Generator().manual_seed(9))[2:])
