import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef

import fewbits.rng_tracker as rng
from fewbits.rng_tracker import CheckpointWithoutOutput, CheckpointWithoutOutputManager


class Plain:
    def checkpoint(self, function, *args):
        return function(*args)

    def discard_output_and_register_recompute(self, hook_tensor):
        pass


def block(kind, weight, calls, x):
    def activation(x, rate):
        calls.append(rate)
        with rng.get_cuda_rng_tracker().fork():
            return F.dropout((x @ weight).sigmoid(), rate), x.cos() @ weight

    region = kind()
    first, second = region.checkpoint(activation, x, 0.3)
    y = first[:, 1:] * second[:, :-1]  # saves views
    region.discard_output_and_register_recompute(y)
    if kind is not Plain and len(calls) == 1:
        assert first.untyped_storage().nbytes() == second.untyped_storage().nbytes() == 0
    return y.sin()


def gradients(kind, *, frozen, nested, autocast):
    rng.model_parallel_cuda_manual_seed(1)
    with rng.get_cuda_rng_tracker().device as device:
        x, weight = torch.randn(4, 8).requires_grad_(not frozen), torch.randn(8, 8).requires_grad_()
    run = partial(block, kind, weight, calls := [])
    with torch.autocast(device.type, enabled=autocast):
        loss = (rng.checkpoint(run, False, x) if nested else run(x)).sum()
    found = torch.autograd.grad(loss, weight, retain_graph=True)
    assert nested or len(calls) == (1 if kind is Plain else 2)
    loss.backward()
    return found, weight.grad, x.grad, rng.get_cuda_rng_tracker().get_states()


@pytest.mark.parametrize("case", [None, "frozen", "nested", "autocast"])
def test_outputs_are_freed_and_the_gradients_are_the_plain_ones_bitwise(case):
    options = {name: name == case for name in ("frozen", "nested", "autocast")}
    found = (gradients(kind, **options) for kind in (CheckpointWithoutOutput, Plain))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_manager_recomputes_a_chain_in_order_and_then_holds_nothing():
    x, manager = torch.randn(8, requires_grad=True), CheckpointWithoutOutputManager()
    y, memory = x, []
    for _ in range(3):
        region = CheckpointWithoutOutput(ckpt_manager=manager)
        y = region.checkpoint(torch.sin, y)
        region.discard_output_and_register_recompute(y)
        memory.append(StorageWeakRef(y.untyped_storage()))
    loss = y.square().sum()
    manager.discard_all_outputs_and_register_unified_recompute(loss)
    assert y.untyped_storage().nbytes() == 0
    del y
    found = torch.autograd.grad(loss, x)
    assert torch.equal(*found, *torch.autograd.grad(x.sin().sin().sin().square().sum(), x))
    gc.collect()
    assert all(each.expired() for each in memory)


def test_inputs_and_tensors_from_outside_are_never_freed():
    weight = torch.ones(4, requires_grad=True)
    x, earlier = weight * 2, weight * 3

    def function(x):
        return x.view(2, 2), weight[1:], earlier

    with pytest.raises(ValueError, match="retain_input_tensors=True"):
        CheckpointWithoutOutput().checkpoint(function, x)
    region = CheckpointWithoutOutput(retain_input_tensors=True)
    outputs = region.checkpoint(function, x)
    region.discard_output_and_register_recompute(sum(each.sum() for each in outputs))
    assert [each.untyped_storage().nbytes() for each in outputs] == [16] * 3


def test_outputs_stay_if_they_could_not_be_restored():
    region, x = CheckpointWithoutOutput(), torch.ones(4, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"call checkpoint\(\)"):
        region.discard_output_and_register_recompute(x)
    y = region.checkpoint(torch.sin, x)
    region.discard_output_and_register_recompute(y.detach() * 2)
    z = region.checkpoint(torch.sin, x)
    with pytest.raises(RuntimeError, match="shares an output's memory"):
        region.discard_output_and_register_recompute(z)
    with pytest.raises(RuntimeError, match="modified in place"):
        region.discard_output_and_register_recompute(z.neg_().square())
    assert torch.equal(y, -z)
    with pytest.raises(NotImplementedError, match="fp8"):
        CheckpointWithoutOutput(fp8="hybrid")


def test_a_backward_pass_that_misses_the_hook_is_an_error():
    region = CheckpointWithoutOutput()
    y = region.checkpoint(torch.sin, torch.ones(4, requires_grad=True))
    hooked, other = y.square(), y.cos()
    region.discard_output_and_register_recompute(hooked)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        other.sum().backward()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


@pytest.mark.parametrize("is_held", [False, True])
def test_reading_a_discarded_output_is_an_error_until_it_is_restored(is_held):
    region, x = CheckpointWithoutOutput(), torch.randn(4, requires_grad=True)
    held = [region.checkpoint(torch.sin, x)]
    loss = Square.apply(held[0]).sum()
    region.discard_output_and_register_recompute(loss)
    assert (held[0].shape, held[0].dim(), held[0].dtype) == ((4,), 1, torch.float32)
    for read in lambda y: y.data, lambda y: y[1:], repr, x.add, lambda y: torch.cat([y]):
        with pytest.raises(RuntimeError, match="was discarded"):
            read(held[0])
    held = held if is_held else []
    loss.backward()
    torch.testing.assert_close(x.grad, (2 * x).sin())
    assert all(type(y) is torch.Tensor and torch.equal(y, x.sin()) for y in held)


def test_a_dtensor_is_kept():
    x, region = torch.randn(4, requires_grad=True), CheckpointWithoutOutput()
    mesh = rng.initialize_model_parallel()["tp"]
    y = region.checkpoint(torch.sin, DTensor.from_local(x, mesh))
    region.discard_output_and_register_recompute(squares := y * y)
    squares.to_local().sum().backward()
    torch.testing.assert_close(x.grad, (2 * x).sin())


@pytest.mark.parametrize("manager", [None, CheckpointWithoutOutputManager])
def test_a_graph_that_gets_no_backward_pass_is_freed(manager):
    x, manager = torch.randn(4, requires_grad=True).exp(), manager and manager()
    region = CheckpointWithoutOutput(ckpt_manager=manager)
    y = region.checkpoint(torch.sin, x).square()
    region.discard_output_and_register_recompute(y)
    if manager:
        manager.discard_all_outputs_and_register_unified_recompute(y)
    memory = StorageWeakRef(x.untyped_storage())
    del x, y
    gc.collect()
    assert memory.expired()
