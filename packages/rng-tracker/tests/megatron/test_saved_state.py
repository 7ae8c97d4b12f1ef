import json
from pathlib import Path

import pytest
import torch

from fewbits.rng_tracker import RNGStatesTracker

FIXTURE = Path(__file__).parents[1] / "fixtures" / "tracker-v1.pt"


def draws(tracker):
    with tracker.fork("a"):
        inside = torch.randn(5, device=tracker.device)
    return [inside.tolist(), torch.randn(5, device=tracker.device).tolist(), torch.rand(5).tolist()]


def test_resuming_from_torch_save_is_bitwise(device, tmp_path):
    tracker, resumed = RNGStatesTracker(device), RNGStatesTracker(device)
    tracker.add("a", 1)
    draws(tracker)
    with tracker.fork("a"):  # Saving in a fork must not take the stream for the default.
        torch.randn(3, device=device)
        torch.save(tracker.state_dict(), tmp_path / "state")
    expected = draws(tracker)
    resumed.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    assert draws(resumed) == expected
    with pytest.raises(ValueError, match="seed 1 already exists"):
        resumed.add("b", 1)


def test_version_1_still_loads():
    """Saved after torch.manual_seed(7), add("a", 11) and three uniform draws from "a"."""
    tracker = RNGStatesTracker("cpu")
    stored = torch.load(FIXTURE, weights_only=True)
    tracker.load_state_dict(stored)
    assert tracker.state_dict().keys() == stored.keys()  # Distributed checkpoints match by name.
    with tracker.fork("a"):
        expected = torch.rand(5, generator=torch.Generator().manual_seed(11))[3:]
        assert torch.equal(torch.rand(2), expected)
    assert torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(7)))


def edited(**changes):
    state = torch.load(FIXTURE, weights_only=True)
    _, name = state
    return state | {name: json.dumps(json.loads(state[name]) | changes)}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: edited() | {"version": 2}, "version 2.*Upgrade"),
        (lambda: {"a": torch.get_rng_state()}, "use set_states"),
        (lambda: {"version": 1}, "damaged"),
        (lambda: edited(streams={"a": "AAAA"}), "damaged"),
        (lambda: edited(defaults={}), "damaged"),
        (lambda: edited(device="cuda"), "saved on 'cuda'.*keys"),
        (lambda: edited(layout={"world": [1, 2], "tp": [1, 2]}), "tp rank 1 of 2.*keys"),
    ],
)
def test_a_refused_state_changes_nothing(state, message):
    tracker = RNGStatesTracker("cpu")
    tracker.add("mine", 3)
    before = tracker.state_dict()
    with pytest.raises(ValueError, match=message):
        tracker.load_state_dict(state())
    assert tracker.state_dict() == before


def test_values_that_are_not_states_are_not_saved():
    tracker = RNGStatesTracker()
    tracker.set_states({"a": 1234})
    with pytest.raises(ValueError, match="'a' is not an RNG state"):
        tracker.state_dict()
