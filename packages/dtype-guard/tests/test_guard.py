import copy
import gc
import sys
import warnings
import weakref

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
    assert_intact,
    assert_same,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

from fewbits.dtype_guard import DTypeInvariantTensor, audit, guard, init_on_device_and_dtype

BF16 = torch.bfloat16
CASTS = {
    "half": lambda model: model.half(),
    "bfloat16": lambda model: model.bfloat16(),
    "double": lambda model: model.double(),
    "float": lambda model: model.float(),
    "to": lambda model: model.to(BF16),
    "to(other)": lambda model: model.to(torch.ones(1, dtype=torch.float16)),
    "type": lambda model: model.type(torch.float16),
    "type by name": lambda model: model.type("torch.DoubleTensor"),
    "from a parent": lambda model: nn.Sequential(model).half()[0],
}


def built_in_the_context():
    with init_on_device_and_dtype():
        return Model(DTypeInvariantTensor)


BUILDERS = {
    "named": lambda: guard(Model(), "inv_freq", "scale"),
    "invariant": lambda: guard(Model(DTypeInvariantTensor)),
    "context": built_in_the_context,
}


@pytest.fixture(params=BUILDERS)
def model(request):
    return BUILDERS[request.param]()


def tied_pair():
    pair = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    pair[1].weight = pair[0].weight
    return pair


@pytest.mark.parametrize("cast", CASTS)
def test_a_cast_spares_guarded_tensors_and_casts_the_rest(model, cast, conversion_mode):
    control, kind = Model(), type(model.rotary.scale)
    control.load_state_dict(model.state_dict())
    assert CASTS[cast](model) is model
    assert_intact(model)
    assert type(model.rotary.scale) is kind
    assert_same(model.linear.weight, CASTS[cast](control).linear.weight)
    assert model.steps.dtype == control.steps.dtype


def test_casting_only_the_owner_spares_them(model):
    model.rotary.half()
    assert_intact(model)


def test_guarded_tensors_follow_the_device(model, device, conversion_mode):
    kinds = [type(tensor) for tensor in (*model.parameters(), *model.buffers())]
    assert_intact(model.to(device, BF16))
    assert model.rotary.inv_freq.device == model.rotary.scale.device == device
    model.to(torch.empty(1, device="meta", dtype=torch.float16))
    for tensor in model.rotary.inv_freq, model.rotary.scale:
        assert (tensor.is_meta, tensor.dtype) == (True, torch.float32)
    model.to_empty(device=device)
    assert model.rotary.inv_freq.device == device
    assert [type(tensor) for tensor in (*model.parameters(), *model.buffers())] == kinds


def test_conversions_other_than_casts_still_apply():
    conv = guard(nn.Conv2d(3, 4, 2), "weight")
    weight = conv.weight.detach().clone()
    conv.to(BF16, memory_format=torch.channels_last).share_memory()
    assert_same(conv.weight, weight)
    assert conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert conv.weight.is_shared()


def test_gradients_keep_their_precision_too(model, conversion_mode):
    model(torch.arange(5)).sum().backward()
    gradient = model.rotary.scale.grad.clone()
    model.bfloat16()
    assert_same(model.rotary.scale.grad, gradient)
    assert model.linear.weight.grad.dtype == BF16


@given(
    builder=st.sampled_from(list(BUILDERS)),
    steps=st.lists(st.sampled_from([*CASTS.values(), *COPIERS, guard]), max_size=5),
)
def test_no_sequence_of_casts_and_copies_touches_them(builder, steps):
    model = BUILDERS[builder]()
    for step in steps:
        model = step(model)
    assert_intact(model.half())
    assert model.linear.weight.dtype == torch.float16


@pytest.mark.parametrize("name", ["0.weight", "1.weight"])
def test_a_tie_survives_whichever_side_is_named_or_cast(name, conversion_mode):
    pair = guard(tied_pair(), name)
    weight = pair[0].weight.detach().clone()
    pair.half()
    assert pair[0].weight is pair[1].weight
    assert pair.to("meta")[0].weight is pair[1].weight
    pair.to_empty(device="cpu").load_state_dict({"1.weight": weight}, strict=False)
    for part in pair:
        assert_same(part.bfloat16().weight, weight)


def test_a_tie_made_after_guarding_is_spared_by_a_cast_of_the_whole():
    pair = guard(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), "1.weight")
    pair[0].weight = pair[1].weight
    weight = pair[1].weight.detach().clone()
    assert_same(pair.half()[0].weight, weight)


@pytest.mark.parametrize("cast", CASTS)
def test_a_complex_buffer_keeps_its_imaginary_part(cast):
    module, values = nn.Module(), torch.polar(torch.ones(32), FREQUENCIES)
    module.register_buffer("turns", values.clone())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        CASTS[cast](guard(module, "turns"))
    assert_same(module.turns, values)
    assert module.to("meta", BF16).turns.is_meta
    assert module.to_empty(device="cpu").turns.dtype == torch.complex64


def test_integer_and_sparse_buffers_can_be_guarded():
    model = Model()
    model.register_buffer("graph", FREQUENCIES.to_sparse())
    guard(model, "steps", "graph").type(torch.float16)
    assert model.steps.tolist() == [2**40 + 1]
    assert_same(model.graph.to_dense(), FREQUENCIES)


def test_protection_outlasts_the_tensor(model):
    model.rotary.inv_freq = model.rotary.inv_freq * 1
    assert_intact(model.half())


def test_a_buffer_that_is_filled_later_can_be_guarded():
    module = nn.Module()
    module.register_buffer("cache", None)
    guard(module, "cache").half()
    module.cache = FREQUENCIES.clone()
    assert_same(module.half().cache, FREQUENCIES)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "rewrite",
    [
        parametrizations.weight_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.identity(layer, "weight"),
    ],
)
def test_protection_follows_a_weight_that_torch_renames(rewrite):
    layer = rewrite(guard(nn.Linear(3, 3), "weight")).half()
    dtypes = {name: parameter.dtype for name, parameter in layer.named_parameters()}
    assert dtypes.pop("bias") == torch.float16
    assert set(dtypes.values()) == {torch.float32}


def test_protection_outlasts_a_parametrization():
    layer = guard(parametrizations.weight_norm(nn.Linear(3, 3)), "weight")
    nn.utils.parametrize.remove_parametrizations(layer, "weight").half()
    assert (layer.weight.dtype, layer.bias.dtype) == (torch.float32, torch.float16)


def test_protection_outlasts_a_replaced_submodule():
    model = guard(nn.Sequential(nn.BatchNorm1d(2)), "running_var")
    norm = nn.SyncBatchNorm.convert_sync_batchnorm(model).half()[0]
    assert (norm.running_var.dtype, norm.running_mean.dtype) == (torch.float32, torch.float16)


def test_a_modules_own_apply_still_runs():
    lstm = guard(nn.LSTM(2, 2), "weight_hh_l0").to("meta", BF16)
    assert [weight.dtype for weight in lstm._flat_weights] == [BF16, torch.float32, BF16, BF16]
    assert all(weight.is_meta for weight in lstm._flat_weights)


def test_an_apply_that_someone_else_installed_still_runs():
    model, calls = Model(), []
    model._apply = lambda fn: calls.append(fn) or nn.Module._apply(model, fn)
    assert_intact(guard(model, "rotary").half())
    assert len(calls) == 1


@pytest.mark.parametrize("assign", [False, True])
def test_a_load_keeps_the_dtype_and_warns_once_of_rounded_values(model, assign, conversion_mode):
    state, kind = Model().bfloat16().state_dict(), type(model.rotary.inv_freq)
    with pytest.warns(UserWarning, match=r"'rotary.scale' \(torch.bfloat16.* 1 more") as caught:
        model.load_state_dict(state, assign=assign)
    assert len(caught) == 1
    assert model.linear.weight.dtype == (BF16 if assign else torch.float32)
    assert_same(model.half().rotary.inv_freq, FREQUENCIES.bfloat16().float())
    assert (type(model.rotary.inv_freq), model.rotary.scale.dtype) == (kind, torch.float32)
    assert state["rotary.inv_freq"].dtype == BF16


@pytest.mark.filterwarnings("error")
def test_an_assigning_load_takes_the_device_and_leaves_the_source(model, device, conversion_mode):
    source = Model().to(device, torch.float64)
    model.to("meta").load_state_dict(source.state_dict(keep_vars=False), assign=True)
    assert_intact(model)
    assert model.rotary.scale.device == device
    assert isinstance(model.rotary.scale, nn.Parameter)
    assert source.rotary.scale.dtype == torch.float64


def test_an_assigning_load_does_not_alter_borrowed_parameters(model):
    source = Model()
    model.load_state_dict(source.state_dict(keep_vars=True), assign=True)
    assert type(source.rotary.scale) is nn.Parameter
    assert type(source.rotary.inv_freq) is torch.Tensor


@pytest.mark.parametrize("keys", [["0.weight"], ["1.weight"], ["0.weight", "1.weight"]])
def test_an_assigning_load_keeps_a_guarded_tie(keys, conversion_mode):
    pair, weight = guard(tied_pair(), "0.weight"), torch.randn(3, 3, dtype=torch.float64)
    pair.load_state_dict(dict.fromkeys(keys, weight), strict=False, assign=True)
    assert pair[0].weight is pair[1].weight
    assert_same(pair[0].weight, weight.float())


def test_an_assigning_load_keeps_the_dtype_under_a_renamed_key(model):
    def rename(module, state, prefix, *_):
        state[f"{prefix}inv_freq"] = state.pop(f"{prefix}old")

    model.rotary.register_load_state_dict_pre_hook(rename)
    model.load_state_dict({"rotary.old": FREQUENCIES.double()}, strict=False, assign=True)
    assert_intact(model)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_is_guarded_by_itself(model, copier):
    clone = copier(model)
    assert_intact(clone.half())
    clone.load_state_dict(Model().double().state_dict(), assign=True)
    assert_intact(clone)
    assert (clone.linear.bias.dtype, model.linear.bias.dtype) == (torch.float64, torch.float32)


def test_a_shallow_copy_that_outlives_its_original_says_what_to_do():
    clone = copy.copy(BUILDERS["named"]())
    with pytest.raises(RuntimeError, match=r"shallow copy.*guard\(module\)"):
        clone.half()
    assert_intact(guard(clone).half())


def test_safetensors_round_trip_is_bitwise(model, tmp_path):
    safetensors.torch.save_model(model.bfloat16(), tmp_path / "model")
    other = BUILDERS["invariant"]().bfloat16()
    other.rotary.inv_freq.zero_()
    safetensors.torch.load_model(other, tmp_path / "model")
    assert_same(other(torch.arange(5)), model(torch.arange(5)))


@pytest.mark.parametrize("fullgraph", [True, False])
def test_it_compiles_and_the_wrapper_can_be_cast(model, device, fullgraph):
    if fullgraph and not COMPILES_SUBCLASSES and type(model.rotary.scale) is DTypeInvariantTensor:
        pytest.skip(GRAPH_BREAKS)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=fullgraph, backend="aot_eager").to(device, BF16)
    positions = torch.arange(8000, 8192, device=device)
    output = compiled(positions)
    output.sum().backward()
    assert type(output) is torch.Tensor
    assert_same(output, model(positions))
    assert_intact(model)
    assert model.rotary.scale.grad.dtype == torch.float32


def test_the_forward_pass_makes_exactly_the_same_calls(model):
    def calls(module):
        events = []
        sys.setprofile(lambda frame, event, _: events.append((event, frame.f_code)))
        try:
            module(torch.arange(3))
        finally:
            sys.setprofile(None)
        return events

    gc.collect()
    assert calls(model) == calls(Model())


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_dropped_model_is_freed_without_the_garbage_collector(builder):
    gc.disable()
    try:
        model = BUILDERS[builder]().half()
        model.load_state_dict(model.state_dict())
        references = [weakref.ref(model), weakref.ref(model.rotary.inv_freq)]
        del model
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("0.rotary.scale", {"0.rotary.scale"}),
        ("inv_freq", {"0.rotary.inv_freq"}),
        ("rotary", {"0.rotary.scale", "0.rotary.inv_freq"}),
        ("*.bias", {"0.linear.bias"}),
        ("lin*.w?ight", {"0.linear.weight"}),
    ],
)
def test_names_and_globs_match_whole_parts(name, kept):
    state = guard(nn.Sequential(Model()), name).half().state_dict()
    assert {key for key, tensor in state.items() if tensor.dtype == torch.float32} == kept


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("inv_frq", ValueError, "'inv_frq' matches no .* Near matches: rotary.inv_freq"),
        ("freq", ValueError, "Near matches: rotary.inv_freq"),
        ("*.linaer.weight", ValueError, "Near matches: linear.weight"),
        ("", ValueError, "Its names look like steps"),
        ("table", ValueError, "'table' is a plain attribute"),
        ("lazy", ValueError, "is lazy"),
        (["scale"], TypeError, "not list"),
    ],
)
def test_a_bad_name_is_explained_and_nothing_is_guarded(name, error, message):
    model = Model()
    model.table, model.lazy = torch.ones(1), nn.LazyLinear(1)
    with pytest.raises(error, match=message):
        guard(model, "scale", name)
    assert model.half().rotary.scale.dtype == torch.float16


@pytest.mark.parametrize("function", [guard, audit])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match=r"takes an nn\.Module, not Tensor"):
        function(torch.ones(1))


def test_a_class_names_all_tensors_in_and_below_its_instances():
    class Block(nn.Sequential):
        pass

    class Norm(nn.BatchNorm1d):
        pass

    model = nn.ModuleList([Block(nn.Linear(1, 1)), Norm(1), nn.Linear(1, 1), nn.Linear(1, 1)])
    guard(model, Block, nn.BatchNorm1d, "3.bias").half()
    narrow = [name for name, it in model.state_dict().items() if it.dtype == torch.float16]
    assert narrow == ["2.weight", "2.bias", "3.weight"]


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        (nn.LayerNorm, ValueError, "no LayerNorm that holds .* classes: Linear"),
        (nn.ReLU, ValueError, "no ReLU that holds"),
        (torch.Tensor, TypeError, "not the class Tensor"),
        (nn.ReLU(), TypeError, "not ReLU"),
    ],
)
def test_a_class_that_names_nothing_is_an_error_and_nothing_is_guarded(name, error, message):
    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU())
    with pytest.raises(error, match=message):
        guard(model, "bias", name, cast_outputs=True)
    assert model.half()[0].bias.dtype == torch.float16
