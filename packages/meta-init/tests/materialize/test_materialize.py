import copy
import dataclasses
import pickle
import weakref

import pytest
import torch
from eager_comparison import differences, eager_and_deferred, value_differences
from support import Built, deferred, eager, elements_drawn, mlp
from torch import nn

from fewbits.meta_init import init_meta_context, is_on_meta_device, materialize_module


def tied(self):
    self.embedding, self.norm, self.head = nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9)
    self.lstm = nn.LSTM(4, 4)
    self.head.weight = self.embedding.weight
    self.table = torch.rand(3)


def test_submodules_in_reverse_order(any_size):
    expected, model = eager_and_deferred(lambda: Built(tied))
    for part in reversed(list(model.modules())):
        materialize_module(part)
    assert differences(expected, model) == []


CONVERSIONS = {
    "half": lambda m: m.half(),
    "there-and-back": lambda m: m.to(torch.bfloat16).float(),
    "one-layer": lambda m: m.norm.double(),
    "cpu": lambda m: m.to("cpu"),
    "frozen": lambda m: m.head.requires_grad_(False),
    "write": lambda m: m.head.bias.data.add_(1),
    "reset": lambda m: m.lstm.reset_parameters(),
    "new-head": lambda m: setattr(m, "extra", nn.Linear(2, 2)),
    "load": lambda m: m.head.load_state_dict(nn.Linear(4, 9).state_dict()),
    "assign": lambda m: m.norm.load_state_dict(nn.BatchNorm1d(4).state_dict(), assign=True),
    "real-data": lambda m: setattr(m.head.bias, "data", torch.ones(9)),
}


@pytest.mark.parametrize("swap", [False, True], ids=["set", "swap"])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_what_is_done_before_materializing_is_honoured(name, swap):
    torch.__future__.set_swap_module_params_on_conversion(swap)
    try:
        expected = eager(Built, tied)
        CONVERSIONS[name](expected)
        model = deferred(Built, tied)
        CONVERSIONS[name](model)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert is_on_meta_device(model)
    assert differences(expected, materialize_module(model)) == []


def test_device_gives_the_cpus_values(device):
    model = materialize_module(deferred(Built, tied), device=device)
    assert {t.device for t in (*model.parameters(), *model.buffers(), model.table)} == {device}
    assert value_differences(eager(Built, tied), model) == []
    assert model.head.weight is model.embedding.weight


def test_a_move_before_materializing_is_honoured(device):
    model = deferred(mlp).to(device)
    assert model[0].weight.is_meta
    assert differences(eager(mlp).to(device), materialize_module(model)) == []


def test_a_model_built_on_a_device_equals_the_eager_one_there(device):
    with device:
        expected, model = eager_and_deferred(mlp)
    assert differences(expected, materialize_module(model)) == []


def test_the_callers_settings_do_not_reach_the_values():
    def constructor(self):
        self.weight = nn.Parameter(torch.rand(40, 40) @ torch.rand(40, 40) + torch.arange(40) / 3)

    expected, model = eager_and_deferred(lambda: Built(constructor))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
            materialize_module(model)
    finally:
        torch.set_default_dtype(torch.float32)
    assert differences(expected, model) == []
    assert not model.weight.is_inference()


def test_an_earlier_optimizer_and_hooks_work_and_the_model_can_be_pickled():
    def build():
        model = nn.LSTM(3, 3)
        model.bias_hh_l0.register_hook(lambda gradient: gradient * 2)
        model.bias_ih_l0.register_post_accumulate_grad_hook(lambda p: p.grad.neg_() is None or None)
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    pairs = eager_and_deferred(build)
    materialize_module(pairs[1][0])
    for model, optimizer in pairs:
        model(torch.ones(2, 3))[0].sum().backward()
        optimizer.step()
    assert differences(pairs[0][0], pairs[1][0]) == []
    restored = pickle.loads(pickle.dumps(materialize_module(deferred(mlp))))
    assert differences(eager(mlp), restored) == []


def test_gradients_from_the_constructor_are_kept():
    def constructor(self):
        self.layer = nn.Linear(3, 3)
        self.layer(torch.rand(3)).sum().backward()

    expected, model = eager_and_deferred(lambda: Built(constructor))
    gradient = materialize_module(model).layer.weight.grad
    assert type(gradient) is torch.Tensor
    assert torch.equal(gradient, expected.layer.weight.grad)


def test_a_kept_view_passes_gradients_and_another_kept_result_refuses_to():
    def constructor(self):
        self.weight = nn.Parameter(torch.rand(3, 2))
        self.column, self.doubled = self.weight.T[1], self.weight * 2

    model = materialize_module(deferred(Built, constructor))
    model.column.sum().backward()
    assert model.weight.grad.tolist() == [[0, 1]] * 3
    with pytest.raises(RuntimeError, match="'doubled' was computed from a parameter"):
        model.doubled.sum().backward()


@dataclasses.dataclass(slots=True)
class Cache:
    table: torch.Tensor


def test_tensors_in_objects_closures_and_unregistered_modules_are_found():
    def constructor(self):
        scale = torch.rand(2)
        self.cache, self.scaled, self.hidden = Cache(torch.rand(2)), lambda: scale, [mlp()]

    expected, model = eager_and_deferred(lambda: Built(constructor))
    materialize_module(model)
    for find in lambda m: m.cache.table, lambda m: m.scaled(), lambda m: m.hidden[0][0].bias:
        assert type(find(model)) is type(find(expected))
        assert torch.equal(find(model), find(expected))


def test_a_way_back_to_the_parent_does_not_materialize_the_other_layers():
    model = deferred(mlp)
    model[0].parent = [model]
    model[0].register_forward_hook(model.forward)
    materialize_module(model[0])
    assert [is_on_meta_device(layer) for layer in model] == [False, True, True]


def test_unwritten_memory_is_zero_and_reported():
    def constructor(self):
        self.forgotten = nn.Parameter(torch.empty(1000))
        self.partial = torch.empty(1000)
        self.partial[0] = 1

    model = deferred(Built, constructor)
    torch.full((1000,), 7.0)  # leaves freed memory that is not zero
    with pytest.warns(UserWarning, match=r"filled with zeros: forgotten\.$"):
        materialize_module(model)
    assert model.forgotten.count_nonzero() == 0
    assert model.partial.count_nonzero() == 1


def test_a_long_history_does_not_exhaust_the_stack():
    def constructor(self):
        self.rows = torch.zeros(3000)
        for row in self.rows:
            row.fill_(2)

    assert materialize_module(deferred(Built, constructor)).rows.sum() == 6000


def test_transform_sees_each_parameter_once_and_no_buffer():
    seen = []

    def transform(name, tensor):
        seen.append(name)
        return tensor.half()

    expected, model = eager_and_deferred(lambda: Built(tied))
    materialize_module(model, transform=transform)
    assert sorted(seen) == sorted(name for name, _ in expected.named_parameters())
    for parameter in expected.parameters():
        parameter.data = parameter.data.half()
    assert differences(expected, model) == []


def test_transform_frees_each_whole_tensor_before_the_next_is_made():
    storages = []

    def shard(name, tensor):
        assert all(storage() is None for storage in storages)
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor.chunk(4)[1]

    model = materialize_module(deferred(mlp), transform=shard)
    assert len(storages) == 6
    assert torch.equal(model[2].weight, eager(mlp)[2].weight[5:10])


def test_copies_of_one_layer_are_drawn_once_and_can_be_transformed_in_place():
    def build():
        layer = nn.Linear(20, 20)
        return nn.Sequential(layer, copy.deepcopy(layer), copy.deepcopy(layer))

    expected, model = eager_and_deferred(build)
    with elements_drawn() as sizes:
        materialize_module(model, transform=lambda name, tensor: tensor.add_(1))
    assert sizes == [400, 20]
    assert all(torch.equal(layer.weight, expected[0].weight + 1) for layer in model)


def test_parameters_that_share_memory_are_transformed_once():
    model = deferred(mlp)
    model[1].weight.data = model[0].weight.data
    materialize_module(model, transform=lambda name, tensor: tensor.mul_(2))
    assert torch.equal(model[1].weight, eager(mlp)[0].weight * 2)
    assert model[1].weight.data_ptr() == model[0].weight.data_ptr()


def test_transform_decides_whether_the_result_is_trained():
    results = {
        "0.weight": lambda t: t.to(torch.int8),
        "0.bias": lambda t: nn.Parameter(t * 2, requires_grad=False),
    }
    model = deferred(mlp, 2)
    model[1].bias.requires_grad_(False)
    materialize_module(model, transform=lambda name, t: results.get(name, torch.clone)(t))
    assert [p.requires_grad for p in model.parameters()] == [False, False, True, False]
    assert {type(p) for p in model.parameters()} == {nn.Parameter}


def test_transform_runs_eagerly_and_with_fresh_numbers_inside_the_context(any_size):
    with init_meta_context():
        model = nn.Linear(20, 20, bias=False)
        materialize_module(model, transform=lambda name, tensor: torch.rand(3))
    assert torch.equal(model.weight, eager(lambda: torch.rand(403))[400:])


def fail_late(name, tensor):
    if name == "2.bias":
        raise KeyError("late")
    return tensor.zero_()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"transform": fail_late}, KeyError, "late"),
        ({"transform": lambda name, tensor: None}, TypeError, "'0.weight' it returned NoneType"),
        ({"transform": "nvfp4"}, TypeError, "transform must be callable"),
        ({"device": "meta"}, ValueError, "'meta' has none"),
        ({"device": "cuda:99"}, ValueError, "cannot use the device 'cuda:99'"),
        ({"device": "gpu"}, ValueError, "cannot use the device 'gpu'"),
        ({"checkpoint": {}}, TypeError, "checkpoint must be a path"),
    ],
)
def test_an_error_changes_nothing(options, error, message):
    model = deferred(mlp)
    with pytest.raises(error, match=message):
        materialize_module(model, **options)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert differences(eager(mlp), materialize_module(model)) == []


def test_plain_meta_tensors_are_refused_by_name():
    model = deferred(mlp)
    model[1].to("meta")
    with pytest.raises(ValueError, match=r"1\.weight, 1\.bias, made on the plain meta device"):
        materialize_module(model)


@pytest.mark.parametrize("function", [materialize_module, is_on_meta_device])
def test_only_modules_are_accepted(function):
    with pytest.raises(TypeError, match=r"expected an nn\.Module, not Tensor"):
        function(torch.ones(1))


def test_a_tensor_that_a_profiler_watches_is_refused_before_anything_changes():
    model = deferred(mlp)
    with torch.profiler.profile(record_shapes=True):
        model[2].bias.sum()
        with pytest.raises(RuntimeError, match=r"weak reference to '2\.bias'"):
            materialize_module(model)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_transform_may_keep_what_it_is_given():
    seen = {}
    model = materialize_module(deferred(mlp), transform=seen.setdefault)
    assert type(seen["1.bias"]) is nn.Parameter
    assert seen["1.bias"].data_ptr() == model[1].bias.data_ptr()


def test_transform_may_not_return_a_deferred_tensor():
    model, other = deferred(mlp), deferred(torch.ones, 20)
    with pytest.raises(ValueError, match="returned a tensor that is still deferred"):
        materialize_module(model, transform=lambda name, tensor: other)
    assert is_on_meta_device(model)
