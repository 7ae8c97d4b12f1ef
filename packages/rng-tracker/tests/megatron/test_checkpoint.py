import contextlib
import copy
import gc

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch.multiprocessing.reductions import StorageWeakRef

import fewbits.rng_tracker as rng
from fewbits.rng_tracker import RNGStatesTracker, checkpoint


def plain(function, flag, *args):
    return function(*args)


def nested(function, flag, *args):
    return checkpoint(lambda *inner: checkpoint(function, flag, *inner).clone(), flag, *args)


def train(call, flag, device, case):
    """Outputs, gradients and the final state of every stream."""
    torch.manual_seed(0)
    tracker = RNGStatesTracker(device)
    tracker.add("a", 1)
    tracker.add("b", 2)
    weight = torch.randn(8, 8, device=device, requires_grad=True)
    x = torch.randn(5, 8, device=device, requires_grad=case != "frozen input")

    def layer(x, repeats):
        for _ in range(repeats):
            with tracker.fork("a"):
                x = F.dropout(x @ weight, 0.3)
            x = F.dropout(x.sin(), 0.3)
        return x.cos()

    with (
        torch.autocast(device.type, torch.bfloat16, enabled=case == "autocast"),
        tracker.fork("b") if case == "inside a fork" else contextlib.nullcontext(),
    ):
        y = call(layer, flag, call(layer, flag, x, 2), 1)
    value = y.detach().clone()
    with tracker.fork("a") if case == "backward in a fork" else contextlib.nullcontext():
        for _ in range(2 if case == "backward twice" else 1):
            y.float().square().sum().backward(retain_graph=True)
    return [value, weight.grad, x.grad, x.detach()], tracker.state_dict()


CASES = "backward twice", "autocast", "frozen input", "inside a fork", "backward in a fork"


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("flag", [None, False, True])
@pytest.mark.parametrize("call", [checkpoint, nested])
def test_gradients_and_streams_equal_the_plain_calls_bitwise(device, call, flag, case):
    expected, streams = train(plain, None, device, case)
    actual, after = train(call, flag, device, case)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert after == streams
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_around_a_fork_is_an_error_not_a_wrong_gradient(reentrant):
    tracker = RNGStatesTracker("cpu")
    tracker.add("a", 1)
    layer = tracker.fork("a")(lambda x: F.dropout(x, 0.5))
    x = torch.ones(8, requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="without rewinding"):
        y.sum().backward()


@pytest.mark.parametrize("made_inside", [False, True])
def test_copied_and_local_trackers_are_replayed_too(made_inside):
    original = RNGStatesTracker("cpu")
    original.add("a", 1)
    twin = copy.deepcopy(original)

    def layer(x):
        with (copy.deepcopy(original) if made_inside else twin).fork("a"):
            return F.dropout(x, 0.5)

    x = torch.ones(64, requires_grad=True)
    y = checkpoint(layer, None, x)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_a_gradient_hook_may_fork():
    tracker = RNGStatesTracker("cpu")
    tracker.add("a", 1)
    x = torch.ones(3, requires_grad=True)
    x.register_hook(tracker.fork("a")(torch.rand_like))
    x.sum().backward()
    assert torch.equal(x.grad, torch.rand(3, generator=torch.Generator().manual_seed(1)))


def test_a_compiled_caller_still_replays():
    rng.model_parallel_cuda_manual_seed(1)
    tracker = rng.get_cuda_rng_tracker()
    layer = tracker.fork()(lambda x: F.dropout(x, 0.5))
    x = torch.ones(64, device=tracker.device, requires_grad=True)
    y = torch.compile(lambda x: checkpoint(layer, None, x * 1), backend="eager")(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_distributed_input_is_left_flat_on_the_trackers_device(mode):
    rng.initialize_model_parallel()
    with mode():
        x = torch.ones(4, 4)
        assert torch.equal(checkpoint(torch.add, True, x, 2 * x), torch.full((4, 4), 3.0))
    assert (x.shape, x.device) == ((16,), rng.get_cuda_rng_tracker().device)


@pytest.mark.parametrize("function", [torch.add, torch.mul, lambda x, y: x, lambda x, y: x.t()])
def test_the_input_is_whole_again_for_its_gradient(device, function):
    x = torch.randn(4, 4, device=device, requires_grad=True)
    twin = x.detach().clone().requires_grad_()
    y = checkpoint(function, True, x, x)
    assert x.shape == (16,)
    assert torch.equal(y, function(twin, twin))
    y.sum().backward()
    function(twin, twin).sum().backward()
    assert torch.equal(x, twin)
    assert torch.equal(x.grad, twin.grad)


@pytest.mark.parametrize("frozen", [False, True])
def test_an_earlier_operation_finds_the_input_it_saved_whole(device, frozen):
    x = torch.randn(4, 4, device=device, requires_grad=not frozen)
    weight = torch.ones(4, 4, device=device, requires_grad=True)
    expected = x.detach() + 1
    loss = (x * weight + checkpoint(torch.add, True, x, weight)).sum()
    assert torch.equal(torch.autograd.grad(loss, weight)[0], expected)


def test_a_slice_is_not_taken_for_an_input():
    x = torch.ones(4, 4, requires_grad=True)
    y = checkpoint(torch.sin, True, x)
    with pytest.raises(ValueError, match="an earlier checkpoint"):
        checkpoint(torch.sin, True, x)
    y.sum().backward()
    assert torch.equal(checkpoint(torch.sin, True, x), y)


def test_the_whole_input_is_freed_after_each_pass(device):
    storages = []

    def layer(x):
        storages.append(StorageWeakRef(x.untyped_storage()))
        return x.sin()

    x = torch.randn(4, 4, device=device, requires_grad=True) * 2
    gc.disable()  # Waiting for the collector would not be freeing.
    try:
        y = checkpoint(layer, True, x)
        assert storages[0].expired()
        del x
        y.sum().backward()
        assert storages[1].expired()
    finally:
        gc.enable()


def test_inputs_that_cannot_be_distributed_are_refused_whole():
    x = torch.ones(4, 4)
    with pytest.raises(ValueError, match="is a view"):
        checkpoint(torch.sin, True, x[:2])
    with pytest.raises(TypeError, match="plain dense tensor, not int"):
        checkpoint(torch.sin, True, 3)
    with pytest.raises(TypeError, match="second argument"):
        checkpoint(torch.sin, x)
    with pytest.raises(RuntimeError, match="modified in place"):
        checkpoint(torch.sin_, True, x)
    with pytest.raises(ZeroDivisionError):
        checkpoint(lambda x: 1 / 0, True, x)
    assert x.shape == (4, 4)


def test_a_write_to_the_slice_is_an_error_not_a_wrong_gradient():
    x = torch.ones(4, 4, requires_grad=True) * 2
    y = checkpoint(torch.sin, True, x)
    x.detach().zero_()
    with pytest.raises(RuntimeError, match="modified in place"):
        y.sum().backward()
