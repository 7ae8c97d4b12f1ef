import copy
import gc
import pickle
import re
import weakref

import pytest
import torch
from support import assert_bitwise, batch, in_fp4_too, loss_of, mlp, scale_state, train
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from fewbits.scaling_meta import Float8Linear, FP4Recipe, ModelState, convert, report, revert


class WithOwnInit(nn.Linear):
    def reset_parameters(self):
        nn.init.eye_(self.weight)
        nn.init.zeros_(self.bias)


class WithOwnForward(nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()


@in_fp4_too
def test_names_identities_ties_and_hooks_stay(recipe):
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9))
    model[1].weight, calls = model[0].weight, []
    model[1].register_forward_hook(lambda *_: calls.append(1))
    before = [*model.named_parameters(remove_duplicate=False), *model.named_modules()]
    assert convert(model, recipe) is model
    after = [*model.named_parameters(remove_duplicate=False), *model.named_modules()]
    assert [(name, id(x)) for name, x in after] == [(name, id(x)) for name, x in before]
    assert type(model[1]) is Float8Linear
    assert isinstance(model[1], nn.Linear)
    model(torch.arange(3))
    assert calls == [1]


@in_fp4_too
def test_revert_leaves_no_trace(recipe):
    model, plain = convert(mlp(), recipe), mlp()
    loss_of(model, 0).backward()
    assert not torch.equal(model(batch(0)), plain(batch(0)))
    assert revert(model) is model
    assert b"fewbits" not in pickle.dumps(model)
    assert [set(vars(m)) for m in model.modules()] == [set(vars(m)) for m in plain.modules()]
    plain.load_state_dict(model.state_dict(), strict=True)
    assert_bitwise(model(batch(0)), plain(batch(0)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_converted_subclass_has_scales_of_its_own(clone):
    original = convert(nn.Sequential(WithOwnInit(20, 20)), "delayed")
    twin = clone(original)
    loss_of(twin, 0).backward()
    assert isinstance(twin[0], Float8Linear)
    assert [m[0].scaling_metas["weight"].scale for m in (original, twin)] == [1, 256]
    assert type(revert(twin)[0]) is WithOwnInit


def test_revert_keeps_a_later_parametrization():
    layer = revert(weight_norm(convert(nn.Linear(4, 4))))
    assert not isinstance(layer, Float8Linear)
    torch.testing.assert_close(layer(torch.eye(4)), layer.weight.T + layer.bias)
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is nn.Linear


def test_what_is_left_out_is_reported():
    model = nn.ModuleDict(
        {
            "good": nn.Linear(4, 4),
            "head": nn.Sequential(nn.Linear(4, 4)),
            "own": WithOwnForward(4, 4),
            "wide": nn.Linear(4, 4).double(),
            "lazy": nn.LazyLinear(4),
            "normed": weight_norm(nn.Linear(4, 4)),
            "attention": nn.MultiheadAttention(4, 1),
            "embedding": nn.Embedding(4, 4),
        }
    )
    with pytest.warns(UserWarning, match=r"left out 'own' \(this WithOwnForward has a forward"):
        found = report(convert(model, "rowwise", skip=["he*"]))
    assert found.recipes == {"good": "rowwise"}
    assert re.match("decoded to (float32|bfloat16): its FP8 products need", found.paths["good"])
    reasons = {
        "head.0": "not chosen",
        "own": "forward of its own",
        "wide": "float64",
        "lazy": "lazy",
        "normed": "parametrized",
        "attention": "not a linear layer",
        "attention.out_proj": "without calling it",
    }
    assert list(found.skipped) == list(reasons)
    assert all(reasons[name] in reason for name, reason in found.skipped.items())
    assert len(str(found).splitlines()) == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "fp8"}, "one of delayed, current"),
        ({"recipe": {"0": "nvfp4", "2": "fp4"}}, "nvfp4, mxfp4, or an FP4Recipe, not 'fp4'"),
        ({"recipe": {"2": "nvfp4", "3": "block"}}, "'3' matches no layer"),
        ({"recipe": {"2": "nvfp4", "1": "block"}}, "'1' matches no layer"),
        ({"recipe": {"*": "nvfp4", "2": None}}, "'2' has no effect, because '\\*' comes first"),
        ({"recipe": {2: "nvfp4"}}, "takes names or globs"),
        ({"recipe": {}}, "is empty"),
        ({"recipe": "nvfp4", "seed": 0.5}, "seed must be an int"),
        ({"skip": nn.Linear(1, 1)}, "takes names or globs"),
        ({"skip": ["0", "haed"]}, "'haed' matches no module"),
        ({"recipe": "delayed", "window_size": -1}, "window_size"),
        ({"recipe": "block", "margin": 1}, "for the delayed recipe"),
        ({"recipe": "delayed", "group": "world"}, "must be a process group"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = mlp()
    with pytest.raises((TypeError, ValueError), match=message):
        convert(model, **options)
    assert type(model[2]) is nn.Linear


def test_converting_again_keeps_the_state_of_the_same_recipe_only():
    model = convert(mlp(), "delayed", skip="2")
    loss_of(model, 0).backward()
    before = scale_state(model[0])
    flat = ModelState.of(convert(model, "delayed")).flattened_scaling_metas
    assert_bitwise(scale_state(model[0]), before)
    assert flat["input"]["amax_counters"].tolist() == [1, 0]
    assert list(convert(model, "block").state_dict()) == list(mlp().state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_converted_on_the_meta_device_trains(assign, device):
    with torch.device("meta"):
        model = convert(mlp(), "delayed")
    assert model(torch.empty(3, 20, device="meta")).shape == (3, 20)
    expected = convert(mlp().to(device), "delayed")
    if not assign:
        model.to_empty(device=device)
    model.load_state_dict(mlp().to(device).state_dict(), assign=assign)
    for each in model, expected:
        loss_of(each, 0).backward()
    assert_bitwise(model.state_dict(), expected.state_dict())


def test_weights_are_freed_with_the_model_but_not_before_its_graph():
    gc.disable()
    try:
        model = convert(mlp(), "delayed")
        loss, weight = loss_of(model, 0), weakref.ref(model[0].weight)
        del model
        loss.backward()
        assert weight().grad.any()
        del loss
        assert weight() is None
    finally:
        gc.enable()


def test_revert_reaches_a_forward_that_a_wrapper_kept():
    model = convert(mlp())
    model[0].kept = model[0].forward
    assert_bitwise(revert(model)[0].kept(batch(0)), mlp()[0](batch(0)))


def test_ddp_does_not_broadcast_the_scales(world):
    model = convert(nn.Sequential(nn.Linear(4, 4)), "delayed")
    ignored = nn.parallel.DistributedDataParallel(model).parameters_to_ignore
    assert ignored == {name for name, _ in model.named_buffers()} != set()


def blocks():
    return nn.ModuleDict({"layers": nn.Sequential(mlp(), mlp()), "head": nn.Linear(20, 3)})


def test_the_first_pattern_that_matches_chooses_the_recipe():
    recipes = {"layers.1.2": None, "layers.1": "delayed", "layers": FP4Recipe(hadamard=False)}
    found = report(convert(blocks(), recipes, margin=1))
    assert found.recipes == {
        "layers.0.0": "nvfp4-no-hadamard",
        "layers.0.2": "nvfp4-no-hadamard",
        "layers.1.0": "delayed",
    }
    assert list(found.skipped) == ["layers.1.2", "head"]


def test_skip_takes_a_function_of_name_and_module():
    model = convert(blocks(), "mxfp4", skip=lambda name, m: "1" in name or m.out_features < 16)
    assert list(report(model).recipes) == ["layers.0.0", "layers.0.2"]


def test_a_run_changes_recipe_midway_as_if_it_had_been_restarted_with_the_new_one():
    later = {"2": None, "*": "delayed"}
    model = convert(mlp(), "nvfp4")
    train(model, optimizer := torch.optim.AdamW(model.parameters()), range(3))
    restarted = revert(copy.deepcopy(model))
    (fresh := torch.optim.AdamW(restarted.parameters())).load_state_dict(
        copy.deepcopy(optimizer.state_dict())
    )
    train(convert(model, later), optimizer, range(3, 5))
    train(convert(restarted, later), fresh, range(3, 5))
    assert type(model[2]) is nn.Linear
    assert optimizer.state[model[0].weight]["step"] == 5
    assert_bitwise(model.state_dict(), restarted.state_dict())
