import copy

import pytest
import torch
from models import COPIERS, FREQUENCIES, assert_same
from torch import nn
from torch.distributed import ReduceOp

from fewbits.dtype_guard import (
    DTypeInvariantTensor,
    NanotronParameter,
    ParallelParameter,
    guard,
    init_on_device_and_dtype,
    sanity_check,
)

PAIRS = (((slice(0, 32),), (slice(32, 64),)),)


def build(wrap=torch.clone):
    model = nn.Sequential(nn.Module(), nn.Module())
    weight = ParallelParameter(wrap(FREQUENCIES.clone()))
    weight.mark_as_tied("0.weight", (0, 2), ReduceOp.SUM, model)
    weight.mark_as_sharded([0, 1], PAIRS, torch.Size([64]))
    model[0].weight = model[1].weight = weight
    return model


def assert_marked(model):
    weight = model[0].weight
    assert weight is model[1].weight
    assert isinstance(weight, ParallelParameter)
    assert (weight.is_tied, weight.is_sharded, weight.requires_grad) == (True, True, True)
    tied, sharded = weight.get_tied_info(), weight.get_sharded_info()
    assert (tied.name, tied.global_ranks, tied.reduce_op) == ("0.weight", (0, 2), ReduceOp.SUM)
    assert tied.root_module is model
    assert (sharded.global_ranks, sharded.unsharded_shape) == ((0, 1), (64,))
    assert sharded.local_global_slices_pairs == PAIRS


def test_metadata_is_one_attribute_that_a_plain_parameter_lacks():
    name = ParallelParameter.METADATA_ATTRIBUTE_NAME
    assert list(vars(build()[0].weight)) == [name]
    assert not hasattr(nn.Parameter(torch.empty(3)), name)
    assert NanotronParameter is ParallelParameter
    assert name == NanotronParameter.NANOTRON_PARAMETER_METADATA_ATTRIBUTE_NAME


def test_it_is_an_ordinary_parameter_otherwise(device):
    weight = ParallelParameter(nn.Parameter(torch.ones(2, device=device)))
    (weight * 3).sum().backward()
    assert weight.grad.tolist() == [3, 3]
    assert type(weight * 3) is type(build().state_dict()["0.weight"]) is torch.Tensor
    assert not ParallelParameter(weight, requires_grad=False).requires_grad


def test_metadata_survives_casts_without_a_guard(device):
    model = build().half().to(device, torch.bfloat16).type(torch.float64)
    assert model[0].weight.dtype == torch.float64
    assert_marked(model)


def test_a_guard_keeps_metadata_wherever_torch_replaces_the_parameter(conversion_mode, device):
    model = guard(build())
    state = {key: torch.ones(32) for key in model.state_dict()}
    for step in (
        lambda: model.to("cpu"),
        model.half,
        lambda: model.to("meta"),
        lambda: model.to_empty(device=device),
        lambda: model.load_state_dict(state, assign=True),
    ):
        step()
        assert_marked(model)
    assert_same(model[0].weight, torch.ones(32))
    assert {type(entry) for entry in state.values()} == {torch.Tensor}


@pytest.mark.parametrize("target", ["cpu", "meta"])
def test_metadata_survives_the_construction_context(conversion_mode, target):
    with init_on_device_and_dtype(target, torch.bfloat16):
        model = build()
    assert (model[0].weight.dtype, model[0].weight.device.type) == (torch.bfloat16, target)
    assert_marked(model.to_empty(device="cpu"))


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_is_tied_within_the_copied_model(copier):
    clone = copier(build())
    assert_marked(clone)
    assert_same(clone[0].weight, FREQUENCIES)
    assert_marked(copier(build()[0].weight).get_tied_info().root_module)


@pytest.mark.parametrize("copier", COPIERS)
def test_it_can_be_invariant_too(copier, conversion_mode):
    model = copier(guard(build(DTypeInvariantTensor))).half()
    assert_marked(model)
    assert_same(model[0].weight, FREQUENCIES)
    with pytest.raises(RuntimeError, match="to half"):
        model[0].weight.half()


def test_rewrapping_copies_the_metadata():
    first = ParallelParameter(torch.ones(1))
    first.mark_as_sharded([0], (), [1])
    second = ParallelParameter(first)
    second.mark_as_tied("w", [0], None, nn.Module())
    assert (second.is_sharded, first.is_tied) == (True, False)


def test_a_subclass_keeps_its_class_and_cannot_drop_invariance():
    class Mine(ParallelParameter):
        pass

    assert type(copy.deepcopy(Mine(torch.ones(1)))) is Mine
    with pytest.raises(TypeError, match="A Mine would let this DTypeInvariantTensor be cast"):
        Mine(DTypeInvariantTensor(torch.ones(1)))


def test_a_tie_knows_its_full_name():
    model = build()
    tied = model[0].weight.get_tied_info()
    assert tied.get_full_name_from_model(model) == "0.weight"
    assert tied.get_full_name_from_model(nn.ModuleDict({"a": model})) == "a.0.weight"
    with pytest.raises(KeyError, match="not part of this model"):
        tied.get_full_name_from_model(nn.Module())


def test_a_mark_is_set_once():
    model = build()
    with pytest.raises(ValueError, match="already marked as tied"):
        model[0].weight.mark_as_tied("other", [1], None, model)
    assert_marked(model)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: p.get_tied_info(), KeyError, "not tied"),
        (lambda p: p.get_sharded_info(), KeyError, "not sharded"),
        (lambda p: p.mark_as_tied("w", [0], None, None), TypeError, "root_module"),
        (lambda p: p.mark_as_tied("w", 0, None, nn.Module()), TypeError, "global_ranks"),
        (lambda p: p.mark_as_sharded([0], (), [-1]), ValueError, "unsharded_shape"),
        (lambda p: ParallelParameter([1.0]), TypeError, "not list"),
    ],
)
def test_bad_input_is_named_and_marks_nothing(call, error, message):
    weight = ParallelParameter(torch.ones(1))
    with pytest.raises(error, match=message):
        call(weight)
    assert (weight.is_tied, weight.is_sharded) == (False, False)


def test_sanity_check_names_a_plain_parameter():
    model = build()
    sanity_check(model)
    model[1].bias = nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match=r"1\.bias is a Parameter"):
        sanity_check(model)
