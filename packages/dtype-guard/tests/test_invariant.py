import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import (
    COMPILES_SUBCLASSES,
    COPIERS,
    FREQUENCIES,
    GRAPH_BREAKS,
    Model,
    assert_same,
    saved_and_loaded,
)
from torch import nn

from fewbits.dtype_guard import DTypeInvariantTensor, ParallelParameter

SIBLINGS = "float double half bfloat16 long int short char byte bool cfloat cdouble chalf".split()  # noqa: SIM905
OTHER = torch.zeros(32, dtype=torch.float16)
CHANGES = {
    "to": lambda x: x.to(torch.float16),
    "to its own dtype": lambda x: x.to(torch.float32),
    "to by keyword": lambda x: x.to(dtype=torch.float32),
    "to with a device": lambda x: x.to("cpu", torch.float16),
    "to a Python type": lambda x: x.to(float),
    "to another tensor": lambda x: x.to(OTHER),
    "to another tensor by keyword": lambda x: x.to(tensor=OTHER),
    "type": lambda x: x.type(torch.float16),
    "type by name": lambda x: x.type("torch.HalfTensor"),
    "type by class": lambda x: x.type(dtype=torch.HalfTensor),
    "type_as": lambda x: x.type_as(OTHER),
    "data": lambda x: setattr(x, "data", OTHER),
}


@pytest.fixture
def x(device):
    return DTypeInvariantTensor(FREQUENCIES.to(device, copy=True))


def test_it_is_a_tensor_whose_values_can_be_written(x):
    assert isinstance(x, torch.Tensor)
    x[0] = 3
    x += 1
    assert type(x) is DTypeInvariantTensor
    assert x[0] == 4
    x.data = torch.ones(2, device=x.device)
    assert x.tolist() == [1, 1]


def test_its_device_can_change(device):
    x = DTypeInvariantTensor(FREQUENCIES)
    for moved, target in (x.to(device), device.type), (x.to(device="meta"), "meta"):
        assert type(moved) is DTypeInvariantTensor
        assert (moved.device.type, moved.dtype) == (target, torch.float32)
    assert type(x.to(device).cpu()) is DTypeInvariantTensor


@pytest.mark.parametrize("name", SIBLINGS)
def test_named_casts_raise_nanotrons_exact_text(x, name):
    with pytest.raises(RuntimeError) as error:
        getattr(x, name)()
    assert str(error.value) == f"Cannot convert the type of an DTypeInvariantTensor to {name}"


@pytest.mark.parametrize("route", CHANGES)
def test_other_casts_raise_nanotrons_exact_text(x, route):
    with pytest.raises(RuntimeError) as error:
        CHANGES[route](x)
    assert str(error.value) == "Cannot change the type of an DTypeInvariantTensor"
    assert_same(x, FREQUENCIES)


def test_torch_itself_refuses_to_set_storage_of_another_dtype(x):
    with pytest.raises(RuntimeError):
        x.set_(OTHER.to(x.device))
    assert_same(x, FREQUENCIES)


def test_results_of_arithmetic_are_plain(x):
    for result in x + 1, 2 * x, x @ x, -x, x.sum(), x[1:], x.view(2, 16), torch.cat([x, x]), x.data:
        assert type(result) is torch.Tensor


def test_copies_stay_invariant(x):
    strided = DTypeInvariantTensor(x[::2])
    for result in x.clone(), x.detach(), x.to(x.device, copy=True), strided.contiguous():
        assert type(result) is DTypeInvariantTensor


@pytest.mark.parametrize("copier", COPIERS)
@given(
    dtype=st.sampled_from([torch.float64, torch.bfloat16, torch.int16, torch.complex64]),
    shape=st.lists(st.integers(0, 3), max_size=3),
)
def test_any_tensor_survives_copying(copier, dtype, shape):
    values = (torch.randn(shape) * 100).to(dtype)
    original = DTypeInvariantTensor(values.clone())
    original.note = ["kept"]
    first, second = copier([original, original])
    original.zero_()
    assert first is second
    assert (type(first), first.note) == (DTypeInvariantTensor, ["kept"])
    assert_same(first, values)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copied_parameter_is_still_one(copier):
    clone = copier(nn.Parameter(DTypeInvariantTensor(torch.ones(2))))
    assert isinstance(clone, nn.Parameter)
    assert (type(clone), clone.requires_grad) == (DTypeInvariantTensor, True)


def test_it_survives_a_state_dict_loaded_with_weights_only():
    state = saved_and_loaded(Model(DTypeInvariantTensor).state_dict(), weights_only=True)
    assert type(state["rotary.inv_freq"]) is type(state["rotary.scale"]) is DTypeInvariantTensor
    for assign in False, True:
        model = Model(lambda tensor: DTypeInvariantTensor(tensor * 0))
        model.load_state_dict(state, assign=assign)
        assert type(model.rotary.inv_freq) is type(model.rotary.scale) is DTypeInvariantTensor
        assert_same(model.rotary.inv_freq, FREQUENCIES)


def test_safetensors_stores_its_values(x):
    assert_same(safetensors.torch.load(safetensors.torch.save({"x": x}))["x"], FREQUENCIES)


def test_it_trains_bitwise_like_a_plain_parameter(device):
    results = []
    for wrap in torch.clone, DTypeInvariantTensor:
        torch.manual_seed(0)
        model = Model(wrap).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(torch.arange(5, device=device)).sum().backward()
            optimizer.step()
        results.append(model.rotary.scale)
    assert_same(*results)
    assert (results[1] != 1.001).all()


@pytest.mark.skipif(not COMPILES_SUBCLASSES, reason=GRAPH_BREAKS)
def test_it_compiles_as_one_graph_beside_a_parallel_parameter(x):
    weight = ParallelParameter(torch.ones(32, device=x.device))

    def function(y):
        return x.to(y.device) * y + x.clone() @ weight + x.data.half() + x.detach()

    y = torch.randn(32, device=x.device)
    assert_same(torch.compile(function, fullgraph=True, backend="aot_eager")(y), function(y))


def test_gradients_flow_through_wrapping_and_copying():
    source = torch.ones(2, requires_grad=True)
    DTypeInvariantTensor(source * 3).clone().sum().backward()
    assert source.grad.tolist() == [3, 3]


def test_wrapping_keeps_a_tensors_role_in_a_module():
    module = nn.Module()
    module.weight = DTypeInvariantTensor(nn.Parameter(torch.ones(1)))
    module.inner = DTypeInvariantTensor(nn.Buffer(torch.ones(1), persistent=False))
    module.outer = nn.Buffer(DTypeInvariantTensor(torch.ones(1)))
    assert [name for name, _ in module.named_parameters()] == ["weight"]
    assert [type(buffer) for buffer in module.buffers()] == [DTypeInvariantTensor] * 2
    assert list(module.state_dict()) == ["weight", "outer"]


def test_casting_an_unguarded_model_raises_and_spares_it():
    model = Model(DTypeInvariantTensor)
    with pytest.raises(RuntimeError, match="Cannot change the type"):
        model.to(torch.bfloat16)
    assert_same(model.rotary.inv_freq, FREQUENCIES)


def test_it_prints_and_names_its_type():
    x = DTypeInvariantTensor(torch.tensor(0.5, dtype=torch.bfloat16))
    assert repr(x) == f"{x}" == "DTypeInvariantTensor(tensor(0.5000, dtype=torch.bfloat16))"
    assert (f"{x:.2f}", x.type()) == ("0.50", "torch.BFloat16Tensor")


@pytest.mark.parametrize(
    "value", [3, [1.0], nn.UninitializedParameter(), ParallelParameter(torch.ones(1))]
)
def test_it_wraps_only_plain_tensors(value):
    with pytest.raises(TypeError, match=type(value).__name__):
        DTypeInvariantTensor(value)
