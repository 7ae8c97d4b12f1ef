"""Objects that the first release pickled whole keep working. The fixtures are never rewritten."""

from pathlib import Path

import pytest
import torch

from fewbits import rng_tracker

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def stored():
    return torch.load(FIXTURES / "objects-v1.pt", weights_only=False)


@pytest.mark.parametrize("model", ["fresh", "called"])
def test_a_keyed_model_draws_the_mask_that_the_first_release_drew(stored, model):
    with rng_tracker.dropout_step(3, samples=[5, 6]):
        assert torch.equal(stored[model](torch.ones(2, 16)), stored["mask"])


def test_references_to_public_functions_and_classes_resolve(stored):
    assert len(stored["functions"]) == 30
    assert all(each is getattr(rng_tracker, each.__name__) for each in stored["functions"])


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_tracker_carries_on_with_its_stream(weights_only):
    with torch.serialization.safe_globals([rng_tracker.RNGStatesTracker]):
        tracker = torch.load(FIXTURES / "tracker-object-v1.pt", weights_only=weights_only)
    with tracker.fork("stream"):
        drawn = torch.rand(3)
    assert torch.equal(drawn, torch.rand(5, generator=torch.Generator().manual_seed(9))[2:])
