"""The graph-safe tracker and the one for inference."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import fewbits.rng_tracker as rng

MODEL = "model-parallel-rng"


def draw(tracker):
    with tracker.fork():
        return torch.rand(4, device=tracker.device)


def seeded(**switches):
    rng.model_parallel_cuda_manual_seed(1, force_reset_rng=True, **switches)
    return rng.get_cuda_rng_tracker()


def test_a_graph_safe_tracker_draws_and_stores_what_an_ordinary_one_does():
    ordinary = seeded()
    expected, state = draw(ordinary), ordinary.state_dict()
    tracker = seeded(use_cudagraphable_rng=True)
    assert torch.equal(draw(tracker), expected)
    assert tracker.state_dict() == state


def test_the_generators_that_a_graph_registers_outlive_every_rewinding():
    tracker = seeded(use_cudagraphable_rng=True)
    registered = rng.get_all_rng_states()[MODEL]
    twins = copy.deepcopy(tracker), pickle.loads(pickle.dumps(tracker))
    states, saved, first = tracker.get_states(), tracker.state_dict(), draw(tracker)
    tracker.set_states(states)
    x = torch.ones(4, device=tracker.device, requires_grad=True)
    rng.checkpoint(lambda x: x * draw(tracker), False, x).sum().backward()
    assert torch.equal(x.grad, first)
    assert not torch.equal(draw(tracker), first)
    tracker.load_state_dict(saved)
    assert torch.equal(torch.rand(4, device=tracker.device, generator=registered), first)
    assert tracker.states_[MODEL] is registered
    for twin in twins:
        assert isinstance(twin.states_[MODEL], torch.Generator)
        assert torch.equal(draw(twin), first)


def test_a_fork_in_a_pretended_capture_only_points_the_generator_elsewhere():
    tracker, default = rng.RNGStatesTracker("cpu", use_cudagraphable_rng=True), mock.Mock()
    tracker.add(MODEL, 1)
    with (
        mock.patch("fewbits.rng_tracker._megatron.tracker.is_capturing", return_value=True),
        mock.patch("torch.cuda.default_generators", {None: default}),
        tracker.fork(),
    ):
        default.graphsafe_set_state.assert_called_once_with(tracker.states_[MODEL])
    default.graphsafe_set_state.assert_called_with(default.graphsafe_get_state.return_value)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_replays_of_a_cuda_graph_go_on_in_the_stream():
    tracker = seeded()
    expected = [draw(tracker) for _ in range(3)]
    tracker, graph = seeded(use_cudagraphable_rng=True), torch.cuda.CUDAGraph()
    for generator in rng.get_all_rng_states().values():
        graph.register_generator_state(generator)
    with torch.cuda.graph(graph):
        drawn = draw(tracker)
    for values in expected[:2]:
        graph.replay()
        assert torch.equal(drawn, values)
    assert torch.equal(draw(tracker), expected[2])


def test_a_converted_state_goes_on_in_the_same_stream():
    tracker = seeded()
    state = tracker.states_[MODEL]
    generator = rng.convert_cuda_rng_state(state, to_graphable=True)
    assert rng.convert_cuda_rng_state(generator, to_graphable=True) is generator
    assert torch.equal(rng.convert_cuda_rng_state(generator), state)
    first = draw(tracker)
    assert torch.equal(torch.rand(4, device=tracker.device, generator=generator), first)
    tracker.states_[MODEL] = state
    assert torch.equal(draw(tracker), first)
    with pytest.raises(ValueError, match="not int"):
        rng.convert_cuda_rng_state(1234)


def test_an_inference_tracker_draws_from_the_default_generator():
    tracker = seeded(inference_rng_tracker=True)
    tracker.add("more", 2)
    assert tracker.get_states() == {}
    generator = torch.Generator(tracker.device).manual_seed(1)
    assert torch.equal(draw(tracker), torch.rand(4, device=tracker.device, generator=generator))


def test_a_switch_stays_on_until_a_reset_is_forced():
    rng.initialize_rng_tracker(use_cudagraphable_rng=True)
    rng.model_parallel_cuda_manual_seed(1)
    tracker = rng.get_cuda_rng_tracker(use_cudagraphable_rng=True)
    with pytest.raises(RuntimeError, match="force_reset=True"):
        rng.initialize_rng_tracker(inference_rng_tracker=True)
    with pytest.raises(NotImplementedError, match="use_te_rng_tracker"):
        rng.get_cuda_rng_tracker(True)
    assert isinstance(tracker.states_[MODEL], torch.Generator)
    rng.initialize_rng_tracker(force_reset=True)
    assert (tracker.use_cudagraphable_rng, tracker.states_) == (False, {})
