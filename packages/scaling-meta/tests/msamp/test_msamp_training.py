import copy
import functools
import io
import pickle
from pathlib import Path

import pytest
import torch
from support import assert_bitwise, gradients, loss_of, mlp, train
from torch import nn

from fewbits.scaling_meta import AdamW, convert, msamp, report
from fewbits.scaling_meta.msamp import (
    DSAdam,
    Dtypes,
    FP8Linear,
    LBAdam,
    LBAdamW,
    LBAdamWBase,
    LinearReplacer,
)

FP32 = {"exp_avg_dtype": torch.float32, "exp_avg_sq_dtype": torch.float32}
FIXTURE = Path(__file__).parents[1] / "fixtures" / "scaled-moments-v1.pt"


def trained(make, **options):
    model = mlp()
    return train(model, make(model.parameters(), **options), range(3)).state_dict()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (functools.partial(LBAdamWBase, **FP32), torch.optim.AdamW),
        (functools.partial(LBAdam, **FP32), torch.optim.Adam),
        (functools.partial(DSAdam, adam_w_mode=False, **FP32), torch.optim.Adam),
        (LBAdamW, AdamW),
        (DSAdam, AdamW),
    ],
)
def test_it_steps_bitwise_as_its_counterpart(ours, theirs):
    options = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.5, "maximize": True}
    assert_bitwise(trained(ours, **options), trained(theirs, **options))


@pytest.mark.parametrize("kind", [LBAdamW, LBAdamWBase])
def test_bias_correction_can_be_turned_off(kind):
    param = torch.zeros(3)
    param.grad = torch.ones(3)
    kind([param], 1.0, False, (0.5, 0.99)).step()
    torch.testing.assert_close(param, torch.full((3,), -0.5 / 0.1))


@pytest.mark.parametrize(
    ("dtype", "rounding"),
    [(torch.uint8, torch.float8_e4m3fn), (torch.int8, torch.float8_e5m2), (torch.half, torch.half)],
)
@pytest.mark.parametrize("tensor_scale", [True, False])
def test_moments_are_stored_in_the_dtype_that_is_named(dtype, rounding, tensor_scale):
    param = torch.zeros(99)
    param.grad = torch.linspace(-2, 1.3, 99)
    optimizer = LBAdamW([param], betas=(0.5, 0.5), exp_avg_dtype=dtype, tensor_scale=tensor_scale)
    optimizer.step()
    state = through_a_file(optimizer.state_dict())["state"][0]
    scale = 2 ** int(torch.tensor(torch.finfo(rounding).max).log2()) if tensor_scale else 1
    assert state["exp_avg_scale_inv"] == 1 / scale
    assert_bitwise(state["exp_avg_value"], (param.grad / 2 * scale).to(rounding).view(dtype))


def through_a_file(state):
    torch.save(state, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("kind", "qtype"),
    [(LBAdam, None), (LBAdamWBase, Dtypes.kfloat16), (functools.partial(DSAdam, **FP32), None)],
)
def test_a_state_dict_a_copy_and_a_pickle_carry_on_bitwise(kind, qtype):
    model = LinearReplacer.replace(mlp(), qtype)
    train(model, optimizer := kind(model.parameters(), weight_decay=0.3), range(2))
    loaded = LinearReplacer.replace(mlp(1), qtype)
    loaded.load_state_dict(through_a_file(model.state_dict()))
    pairs = [(loaded, kind(loaded.parameters())), copy.deepcopy((model, optimizer))]
    pairs[0][1].load_state_dict(through_a_file(optimizer.state_dict()))
    pairs.append(pickle.loads(pickle.dumps((model, optimizer))))
    expected = train(model, optimizer, [2, 3]).state_dict()
    for pair in pairs:
        assert_bitwise(train(*pair, [2, 3]).state_dict(), expected)


@pytest.mark.parametrize("source", [torch.optim.AdamW, LBAdamW, LBAdamWBase])
@pytest.mark.parametrize("target", [LBAdamW, LBAdamWBase])
def test_moments_load_from_any_form(source, target):
    model = mlp()
    train(model, first := source(model.parameters()), range(3))
    second = target((twin := copy.deepcopy(model)).parameters())
    second.load_state_dict(first.state_dict())
    results = (train(*pair, [3]).state_dict() for pair in ((model, first), (twin, second)))
    torch.testing.assert_close(*results, rtol=0, atol=1e-3 / 10)


def test_version_1_of_scaled_moments_opens_and_damage_changes_nothing():
    """It was saved after one step with the gradient (4, -1) and betas of one half."""
    param, stored = torch.zeros(2), torch.load(FIXTURE, weights_only=True)
    optimizer = LBAdamW([param], **FP32)
    optimizer.load_state_dict(stored)
    stored["state"][0]["exp_avg_scale_inv"] *= torch.nan
    with pytest.raises(ValueError, match="scaled exp_avg of a parameter is damaged"):
        optimizer.load_state_dict(stored)
    state = {name: value.tolist() for name, value in optimizer.state[param].items()}
    assert state == {"step": 1, "exp_avg": [2, -0.5], "exp_avg_sq": [8, 0.5]}
    with pytest.raises(ValueError, match="is not Adam's"):
        AdamW([param]).load_state_dict(stored)


@pytest.mark.parametrize(
    ("kind", "ours"), [(torch.optim.Adam, LBAdam), (torch.optim.AdamW, LBAdamW)]
)
def test_o1_carries_on_bitwise_with_its_scheduler_and_runs_hooks_once(kind, ours):
    results, steps = [], []
    for by_hand in True, False:
        model = mlp()
        train(model, optimizer := kind(model.parameters(), weight_decay=0.1), range(2))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        convert(model, "delayed") if by_hand else msamp.initialize(model, optimizer)
        for step in 2, 3:
            train(model, optimizer, [step]), scheduler.step()
        results.append(model.state_dict())
    assert (type(optimizer), len(steps)) == (ours, 4)
    assert_bitwise(*results)


def test_o2_is_our_adamw_on_delayed_scaling_bitwise():
    model = convert(mlp(), "delayed")
    train(model, AdamW(model.parameters()), range(3))
    assert_bitwise(
        train(*msamp.initialize(mlp(), None, "O2"), range(3)).state_dict(), model.state_dict()
    )


def test_layers_are_replaced_unless_marked_and_a_lone_one_is_copied():
    model = mlp()
    model[2].use_fp32_linear, model[0].weight.role = True, "up"
    copied = LinearReplacer.replace(model[0])
    assert (type(model[0]), copied.weight.role) == (nn.Linear, "up")
    assert LinearReplacer.replace(model) is model
    assert report(model).recipes == {"0": "delayed"}
    assert [isinstance(layer, FP8Linear) for layer in (copied, *model)] == [
        True,
        True,
        False,
        False,
    ]
    assert msamp.model_state.flattened_scaling_metas["input"]["amaxs"].shape == (1, 16)


def test_a_layer_takes_the_types_of_its_weight_and_bias():
    layer = FP8Linear(20, 20, weight_qtype=Dtypes.kbfloat16, bias_type=torch.float16)
    assert (layer.weight.value.dtype, layer.bias.dtype) == (torch.bfloat16, torch.float16)


def test_a_limit_of_zero_measures_gradients_and_zero_grad_keeps_them():
    model, optimizer = msamp.initialize(mlp())
    loss_of(model, 0).backward()
    before = copy.deepcopy(gradients(model))
    norm = msamp.clip_grad_norm_(model.parameters(), 0)
    assert_bitwise(gradients(model), before)
    msamp.clip_grad_norm_(model.parameters(), norm / 2)
    torch.testing.assert_close(model[0].bias.grad, before["0.bias"] / 2)
    optimizer.zero_grad()
    assert not model[0].bias.grad.any()


def test_a_step_updates_the_metas_that_were_registered_by_hand():
    module = msamp.ScalingModule()
    module.scaling_metas = {"input": (meta := msamp.ScalingMeta(Dtypes.kfloat8_e4m3))}
    msamp.model_state.register_scaling_metas(module)
    meta.observe(7.0)
    LBAdamW([torch.ones(1)]).step()
    assert meta.scale == 64


def test_a_compiled_model_has_one_graph_and_the_eager_bits():
    results = []
    for wrap in lambda f: f, torch.compile(backend="aot_eager", fullgraph=True):
        model, optimizer = msamp.initialize(mlp())
        results.append(train(model, optimizer, range(2), wrap(model)).state_dict())
    assert_bitwise(*results)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: msamp.initialize(m, torch.optim.SGD(m.parameters())), "not SGD"),
        (lambda m: msamp.initialize(m, torch.optim.Adam(m.parameters(), amsgrad=True)), "amsgrad"),
        (lambda m: msamp.initialize(m, None, "O3"), "'O1' or 'O2'"),
        (lambda m: msamp.initialize(m, use_te=True), "use_te"),
        (lambda m: LinearReplacer.replace(m.to("meta"), Dtypes.kfloat32), "meta device"),
        (lambda m: LinearReplacer.replace(m, Dtypes.kint32), "qtype must be"),
        (lambda m: LBAdamW(m.parameters(), amsgrad=True), "amsgrad"),
        (lambda m: LBAdam(m.parameters(), exp_avg_sq_dtype=torch.int32), "exp_avg_sq_dtype"),
    ],
)
def test_an_option_that_cannot_be_honoured_changes_nothing(call, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        call(model := mlp())
    assert type(model[0]) is nn.Linear
