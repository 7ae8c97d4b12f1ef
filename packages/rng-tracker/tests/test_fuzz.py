"""A damaged state is refused quickly and changes nothing, or it loads and works."""

import json

import torch
from damage import damaged_bytes, damaged_json, damaged_objects
from fuzzing import fuzz, refused

from fewbits.rng_tracker import RNGStatesTracker


def tracker_with(name, seed):
    tracker = RNGStatesTracker("cpu")
    tracker.add(name, seed)
    return tracker


def test_a_damaged_state():
    valid = tracker_with("saved", 1).state_dict()
    _, (entry, text) = valid.items()

    def check(case):
        state = case.random.choice(
            [
                lambda: damaged_objects(case, valid),
                lambda: valid | {entry: damaged_bytes(case, text.encode(), 300).decode("latin-1")},
                *[lambda: valid | {entry: damaged_json(case, json.loads(text))}] * 3,
            ]
        )()
        tracker = tracker_with("mine", 2)
        before = tracker.state_dict()
        if refused(lambda: tracker.load_state_dict(state), "^load_state_dict: "):
            assert tracker.state_dict() == before
            return
        for name in tracker.get_states():
            with tracker.fork(name):
                assert torch.rand(700).max() < 1

    fuzz(check, 200)
