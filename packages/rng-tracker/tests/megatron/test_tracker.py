import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fewbits.rng_tracker as rng
from fewbits.rng_tracker import RNGStatesTracker


def global_state(device):
    return torch.get_rng_state() if device.type == "cpu" else torch.cuda.get_rng_state(device)


def state_after_seeding(device, seed):
    torch.manual_seed(seed)
    return global_state(device)


@pytest.fixture
def tracker(device):
    tracker = RNGStatesTracker(device)
    tracker.add("a", 1)
    tracker.add("b", 2)
    return tracker


def test_the_default_device_is_the_accelerator_or_else_the_cpu():
    expected = (
        torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    )
    assert rng.CudaRNGStatesTracker().device.type == str(expected)
    with pytest.raises(ValueError, match="no generator for 'meta'"):
        RNGStatesTracker("meta")


def test_add_stores_the_seeded_state_and_leaves_the_global_generator(tracker, device):
    before = global_state(device)
    tracker.add("c", 1111)
    assert torch.equal(global_state(device), before)
    assert torch.equal(tracker.get_states()["c"], state_after_seeding(device, 1111))


@pytest.mark.parametrize(
    ("name", "seed", "error", "message"),
    [
        ("a", 3, ValueError, "'a' already exists"),
        ("c", 1, ValueError, "seed 1 already exists"),
        ("c", 3.0, TypeError, "integer"),
        ("c", 2**64, ValueError, "64 bits"),
        (3, 3, TypeError, "string"),
    ],
)
def test_a_refused_add_uses_up_neither_name_nor_seed(tracker, name, seed, error, message):
    with pytest.raises(error, match=message):
        tracker.add(name, seed)
    tracker.add("c", 3)
    assert list(tracker.get_states()) == ["a", "b", "c"]


def test_seeds_that_the_cpu_generator_cannot_tell_apart_are_repeats():
    first, second = (torch.Generator().manual_seed(seed) for seed in (5, 2**32 + 5))
    assert torch.rand(1, generator=first) == torch.rand(1, generator=second)
    tracker = RNGStatesTracker("cpu")
    tracker.add("a", 5)
    with pytest.raises(ValueError, match="reads 32 bits"):
        tracker.add("b", 2**32 + 5)


def test_merely_calling_fork_changes_nothing(tracker, device):
    before = global_state(device)
    unentered = tracker.fork("a")
    assert torch.equal(global_state(device), before)
    assert torch.equal(tracker.get_states()["a"], state_after_seeding(device, 1))
    del unentered


def test_states_come_back_uninspected_and_reset_empties_them():
    tracker, states = RNGStatesTracker(), {"state1": 1234}
    assert not tracker.is_initialized()
    tracker.set_states(states)
    assert tracker.get_states() == {"state1": 1234}
    assert tracker.is_initialized()
    with pytest.raises(ValueError, match="not an RNG state"), tracker.fork("state1"):
        pass
    tracker.add("state2", 1)
    tracker.reset()
    assert tracker.get_states() == {}
    assert states == {"state1": 1234}
    tracker.add("state2", 1)


def test_an_unknown_stream_is_named(tracker):
    with pytest.raises(ValueError, match="'model-parallel-rng' is not added"), tracker.fork():
        pass


PROGRAMS = st.recursive(
    st.just("draw"),
    lambda inner: st.tuples(st.sampled_from("abc"), st.lists(inner, max_size=4), st.booleans()),
    max_leaves=12,
)


@given(st.lists(PROGRAMS, max_size=4), st.booleans())
def test_any_nesting_of_forks_and_exceptions_draws_each_stream_in_order(device, program, graphs):
    seeds = {None: 0, "a": 1, "b": 2, "c": 3}
    first, second = RNGStatesTracker(device, use_cudagraphable_rng=graphs), RNGStatesTracker(device)
    owners = {"a": first, "b": first, "c": second}
    for name, owner in owners.items():
        owner.add(name, seeds[name])
    oracles = {name: torch.Generator(device).manual_seed(seed) for name, seed in seeds.items()}
    torch.manual_seed(0)

    def run(steps, current):
        for step in [*steps, "draw"]:
            if step == "draw":
                expected = torch.rand(3, device=device, generator=oracles[current])
                assert torch.equal(torch.rand(3, device=device), expected)
                continue
            name, inner, fails = step
            with contextlib.suppress(ZeroDivisionError), owners[name].fork(name):
                run(inner, name)
                if fails:
                    raise ZeroDivisionError

    run(program, None)
    for name, owner in owners.items():
        assert torch.equal(
            rng.convert_cuda_rng_state(owner.get_states()[name]), oracles[name].get_state()
        )


def test_states_taken_and_set_inside_a_fork_are_the_live_ones(tracker, device):
    with tracker.fork("a"):
        torch.rand(3, device=device)
        states = tracker.get_states()
        first = torch.rand(3, device=device)
        tracker.set_states(states)
        assert torch.equal(torch.rand(3, device=device), first)
        with pytest.raises(RuntimeError, match="inside a fork"):
            tracker.reset()
        with pytest.raises(RuntimeError, match="inside a fork"):
            tracker.set_states({})


def test_megatrons_streams_get_megatrons_seeds():
    tracker = rng.get_cuda_rng_tracker()
    tracker.add("stale", 1234)
    rng.model_parallel_cuda_manual_seed(1234, tp_rank=3, ep_rank=2, etp_rank=1)
    default, states = global_state(tracker.device), tracker.get_states()
    seeds = {"data-parallel-rng": 1234, "model-parallel-rng": 3955, "expert-parallel-rng": 2459}
    assert states.keys() == seeds.keys()
    assert torch.equal(default, state_after_seeding(tracker.device, 1234))
    for name, seed in seeds.items():
        assert torch.equal(states[name], state_after_seeding(tracker.device, seed))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"tp_rank": 6, "ep_rank": 17}, ValueError),  # Megatron's formulas meet here.
        ({"tp_rank": -1}, ValueError),
        ({"te_rng_tracker": True}, NotImplementedError),
    ],
)
def test_refused_seeding_changes_nothing(options, error):
    tracker = rng.get_cuda_rng_tracker()
    rng.model_parallel_cuda_manual_seed(1, False, False, False, force_reset_rng=True)
    before = tracker.state_dict()
    with pytest.raises(error):
        rng.model_parallel_cuda_manual_seed(2, **options)
    assert tracker.state_dict() == before
