import copy
import ctypes
import math

import pytest
import torch
from torch import nn

from fewbits.rng_tracker import init_model, key, normal_, trunc_normal_, uniform_


def build():
    return nn.Sequential(
        nn.Embedding(7, 8, padding_idx=2),
        nn.TransformerEncoderLayer(8, 2, 16),
        nn.Conv2d(2, 3, 3),
        nn.BatchNorm1d(4),
        nn.LSTM(4, 4),
    )


def assert_same(first, second):
    torch.testing.assert_close(
        first.state_dict(), second.state_dict(), rtol=0, atol=0, check_device=False
    )


def test_values_depend_on_the_seed_alone_and_parameters_keep_their_identity(device):
    with torch.device("meta"):
        empty = build()
    model = build().to(device)
    model[3].running_mean += 1
    parameters, state = list(model.parameters()), torch.get_rng_state()
    assert init_model(model, 5) is model
    assert torch.equal(torch.get_rng_state(), state)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert_same(model, init_model(empty.to_empty(device="cpu"), 5))
    assert not torch.equal(model[0].weight.cpu(), init_model(build(), 6)[0].weight)


def test_each_parameter_is_its_modules_distribution_under_the_key_of_its_name():
    model = init_model(build(), 5)
    table = normal_(torch.empty(7, 8), key(5, "0.weight"))
    table[2] = 0
    assert torch.equal(model[0].weight, table)
    bound = 1 / math.sqrt(8)
    bias = uniform_(torch.empty(16), key(5, "1.linear1.bias"), -bound, bound)
    assert torch.equal(model[1].linear1.bias, bias)
    assert not model[1].self_attn.out_proj.bias.any()  # The parent overrules its child.


def test_init_may_use_trunc_normal_and_scale_it():
    def init(module):
        nn.init.trunc_normal_(module.weight, std=0.5, a=-0.25, b=1.0)
        module.weight.data.mul_(0.3)

    original = nn.init._no_grad_trunc_normal_
    expected = trunc_normal_(torch.empty(4, 8), key(5, "weight"), 0.0, 0.5, -0.25, 1.0) * 0.3
    assert torch.equal(init_model(nn.Linear(8, 4), 5, init=init).weight, expected)
    assert nn.init._no_grad_trunc_normal_ is original


UNUSUAL = {
    "orthogonal": lambda m: nn.init.orthogonal_(m.weight),
    "halves": lambda m: [half.normal_() for half in m.weight.chunk(2)],
    "copy": lambda m: m.weight.copy_(torch.randn(4, 8) + torch.rand_like(m.weight)),
    "data": lambda m: setattr(m.weight, "data", torch.randn(4, 8)),
    "new parameter": lambda m: setattr(m, "weight", nn.Parameter(torch.randn(4, 8))),
    "numpy": lambda m: m.weight.copy_(torch.tensor(2 * m.weight.detach().numpy())),
    "list": lambda m: m.weight.copy_(2 * torch.tensor(m.weight.tolist())),
    "column": lambda m: m.weight[:, 1].zero_(),
    "assignment": lambda m: m.weight.__setitem__((0, 0), 3.0),
}


@pytest.mark.parametrize("init", UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_initialisers_take_effect_and_are_keyed(init):
    first, second = (init_model(nn.Linear(8, 4), 5, init=init) for _ in range(2))
    assert_same(first, second)
    assert not torch.equal(first.weight, init_model(nn.Linear(8, 4), 5).weight)
    assert first.weight.unique().numel() >= 29


@pytest.mark.parametrize("name", ["numpy", "list", "column", "assignment"])
def test_edits_without_draws_equal_the_same_edits_made_afterwards(name):
    expected = init_model(nn.Linear(8, 4), 5)
    with torch.no_grad():
        UNUSUAL[name](expected)
    assert_same(init_model(nn.Linear(8, 4), 5, init=UNUSUAL[name]), expected)


def test_parts_and_wrappers_get_the_whole_models_values():
    whole = init_model(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), 5)
    assert_same(init_model(nn.Sequential(nn.Linear(4, 4)), 5, names={"0": "2"})[0], whole[2])
    wrapped = nn.Sequential(torch.compile(nn.Linear(4, 4), backend="eager"))
    assert torch.equal(init_model(wrapped, 5)[0].weight, whole[0].weight)
    assert not torch.equal(whole[0].weight, whole[1].weight)


def test_ties_survive_and_skipping_either_name_keeps_the_values():
    model = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 4))
    model[1].weight = model[0].weight
    before = model[0].weight.clone()
    assert torch.equal(init_model(model, 5, skip=["1.weight"])[0].weight, before)
    assert init_model(model, 5)[1].weight is model[0].weight
    assert not torch.equal(model[0].weight, before)


def with_extra(model):
    model.extra = nn.Parameter(torch.randn(4))


def mark(model):
    model[1].weight.tensor_model_parallel = True


def on_extra(write):
    return {"init": lambda module: hasattr(module, "extra") and write(module.extra)}


@pytest.mark.parametrize(
    ("prepare", "options", "message"),
    [
        (with_extra, {}, r"no initialiser sets all of \['extra'\]"),
        (with_extra, on_extra(lambda p: p[:2].zero_()), "no initialiser sets"),
        (with_extra, on_extra(lambda p: p.mul_(2)), "no initialiser sets"),
        (with_extra, on_extra(lambda p: p.bernoulli_()), "cannot be keyed"),
        (with_extra, on_extra(lambda p: p.normal_(0, -1)), "std"),
        (mark, {}, "'1.weight' is a plain shard"),
        (lambda model: model[1].double(), {}, "float64"),
        (id, {"skip": ["2"]}, "matches none"),
        (id, {"names": {"2": "3"}}, "which the model does not"),
        (id, {"names": {"0": "1"}}, "both named '1.weight'"),
    ],
)
def test_a_refusal_changes_nothing(prepare, options, message):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    prepare(model)
    before = copy.deepcopy(model)
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        init_model(model, 5, **options)
    assert_same(model, before)


@pytest.mark.parametrize("alias", [lambda p: p, lambda p: p.data, lambda p: p.data[0]])
def test_a_write_through_an_old_reference_is_an_error_not_lost(alias):
    model = nn.Linear(4, 4)
    before, old = copy.deepcopy(model), alias(model.weight)
    with pytest.raises(RuntimeError, match="reference to 'weight' that was taken earlier"):
        init_model(model, 5, init=lambda module: nn.init.zeros_(old))
    assert_same(model, before)


def test_initialisers_see_the_marks_on_parameters():
    model = nn.Linear(4, 4)
    model.bias.level = 3.0
    init_model(model, 5, init=lambda module: module.bias.fill_(module.bias.level))
    assert model.bias.tolist() == [3.0] * 4


def test_usual_initialisers_never_fill_the_whole_sized_stand_in():
    written = []

    def init(module):
        ctypes.memset(module.weight.data_ptr(), 0, module.weight.nbytes)
        nn.init.trunc_normal_(module.weight)
        module.weight.mul_(2)[1].zero_()
        written.append(module.weight)

    assert init_model(nn.Embedding(4, 8, padding_idx=0), 5, init=init).weight.any()
    assert not written[0].any()


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_an_empty_parameter_needs_no_initialiser():
    assert not init_model(nn.Linear(0, 3), 5).bias.any()


def test_tensors_without_memory_are_refused():
    with pytest.raises(ValueError, match="to_empty"):
        init_model(nn.Linear(4, 4, device="meta"), 5)
    with pytest.raises(ValueError, match="is lazy"):
        init_model(nn.LazyLinear(4), 5)
