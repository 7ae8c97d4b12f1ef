"""When delayed scales move, and when they must not."""

import copy
import io
from functools import partial

import pytest
import torch
from support import assert_bitwise, batch, gradients, in_fp4_too, loss_of, mlp, scale_state, train
from torch import nn
from torch.utils.checkpoint import checkpoint

from fewbits.scaling_meta import AdamW, Float8Linear, convert
from fewbits.scaling_meta._scales.meta import ScaleTable


def counters(layer):
    return {key: int(meta.amax_counter) for key, meta in layer.scaling_metas.items()}


def test_step_one_is_scaled_by_its_own_values(device):
    models = [convert(mlp().to(device), recipe) for recipe in ("delayed", "current")]
    for model in models:
        (loss_of(model, 0) * 1e-12).backward()
    assert_bitwise(*map(gradients, models))


def test_later_steps_are_scaled_by_the_window(device):
    layer = Float8Linear(1, 1, False, device, recipe="delayed", window_size=2)
    nn.init.ones_(layer.weight)
    outputs, scales = [], []
    for value in 1.0, 8.0, 1.0, 1.0:
        outputs.append(layer(torch.full((1, 1), value, device=device)))
        outputs[-1].backward()
        scales.append(layer.scaling_metas["input"].scale.item())
    assert outputs == [1, 448 / 256, 1, 1]
    assert scales == [256, 32, 32, 256]
    assert layer.scaling_metas["wgrad"].amax.tolist() == [1, 1]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", ["delayed", "mxfp8", "nvfp4"])
def test_checkpointing_changes_no_bit_even_of_a_layer_used_twice(recipe, reentrant, device):
    results = []
    for call in lambda f, x: f(x), partial(checkpoint, use_reentrant=reentrant):
        model = convert(mlp().to(device), recipe, window_size=1)

        def twice(x, model=model, call=call):
            return call(model, call(model, x.requires_grad_()) * 30)

        train(model, torch.optim.SGD(model.parameters(), 1e-3), range(4), twice)
        results.append((gradients(model), model.state_dict()))
    assert_bitwise(*results)


def test_each_accumulated_backward_pass_is_one_entry():
    model = convert(mlp(), "delayed")
    losses = [loss_of(model, step) for step in range(3)]
    for loss in losses:
        loss.backward()
    amaxes = [batch(step).abs().max() for step in (2, 1, 0)]
    assert model[0].scaling_metas["input"].amax[:4].tolist() == [*amaxes, 0]


def test_evaluation_changes_no_state():
    model = convert(mlp(), "delayed")
    loss_of(model, 0).backward()
    twin, before = copy.deepcopy(model), scale_state(model)
    for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
        with mode():
            model(batch(1) * 1000)
    loss_of(model.eval(), 2).backward()
    assert_bitwise(scale_state(model), before)
    for each in model.train(), twin:
        loss_of(each, 3).backward()
    assert_bitwise(scale_state(model), scale_state(twin))


def test_frozen_and_unused_layers_hold_nobody_back():
    layers = convert(nn.ModuleList(nn.Linear(20, 20) for _ in range(4)), "delayed")
    first, used, frozen, unused = layers
    nn.Sequential(first, frozen).requires_grad_(False)
    unused(batch(0)).sum().backward()
    before = scale_state(unused)
    frozen(used(first(batch(1)))).sum().backward()
    assert set(counters(first).values()) == {0}
    assert set(counters(used).values()) == {1}
    assert set(counters(frozen).values()) == {0}
    assert_bitwise(scale_state(unused), before)


def test_two_models_leave_each_other_alone():
    alone, first, second = (convert(mlp(), "delayed") for _ in range(3))
    for step in range(3):
        loss_of(alone, step).backward()
        (loss_of(first, step) + loss_of(second, step + 9)).backward()
        loss_of(second, step).backward()
    assert_bitwise(scale_state(first), scale_state(alone))
    assert set(counters(second[0]).values()) == {6}


def test_a_failed_backward_pass_does_not_stop_later_updates():
    model, x = convert(mlp(), "delayed"), batch(0).requires_grad_()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(x).sum().backward()
    loss_of(model, 1).backward()
    assert set(counters(model[0]).values()) == {1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@in_fp4_too
def test_a_resumed_run_is_the_unbroken_one_bitwise(recipe, dtype, device):
    def start(seed):
        model = convert(mlp(seed), recipe, window_size=4).to(device, dtype)
        return model, AdamW(model.parameters(), 1e-2, seed=seed)

    unbroken, (model, optimizer), file = start(1), start(2), io.BytesIO()
    train(*unbroken, range(10))
    torch.save([part.state_dict() for part in unbroken], file)
    train(*unbroken, range(10, 20))
    train(model, optimizer, [77])
    file.seek(0)
    for part, state in zip((model, optimizer), torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    train(model, optimizer, range(10, 20))
    assert_bitwise(model.state_dict(), unbroken[0].state_dict())
    assert_bitwise(optimizer.state_dict(), unbroken[1].state_dict())


def test_plain_weights_load_strictly_and_restart_the_warm_up():
    model = convert(mlp(), "delayed")
    (loss_of(model, 0) * 1e-9).backward()
    before = scale_state(model)
    model.load_state_dict({}, strict=False)
    assert_bitwise(scale_state(model), before)
    model.load_state_dict(mlp(1).state_dict(), strict=True)
    fresh = convert(mlp(1), "delayed")
    for each in model, fresh:
        each.zero_grad()
        loss_of(each, 1).backward()
    assert_bitwise(gradients(model), gradients(fresh))
    assert_bitwise(model.state_dict(), fresh.state_dict())


@pytest.mark.parametrize("stop", [lambda m: m.requires_grad_(False), lambda m: m.eval()])
def test_a_layer_that_no_longer_trains_ignores_its_stale_history(stop):
    model = convert(mlp(), "delayed")
    loss_of(model, 0).backward()
    assert_bitwise(stop(model)(batch(0) * 20), convert(mlp(), "current")(batch(0) * 20))


def test_a_compiled_layer_that_the_loss_ignores_does_not_move():
    used, unused = convert(nn.ModuleList([mlp(), mlp()]), "delayed")
    run = torch.compile(lambda x: (used(x), unused(x)), backend="aot_eager")
    run(batch(0))[0].sum().backward()
    assert [set(counters(model[0]).values()) for model in (used, unused)] == [{1}, {0}]


@pytest.mark.parametrize("source", [mlp, lambda: convert(mlp(), "delayed")])
def test_loading_discards_what_was_observed_but_not_yet_recorded(source):
    model = convert(mlp(), "delayed")
    model[0].scaling_metas["input"].observe(1000.0)
    with torch.inference_mode():
        model.to("cpu")
    model.load_state_dict(source().state_dict())
    loss_of(model, 0).backward()
    assert model[0].scaling_metas["input"].amax[0] == batch(0).abs().max()


def test_scales_that_were_cast_to_16_bits_are_not_trusted():
    model = convert(mlp(), "delayed")
    loss_of(model, 0).backward()
    with pytest.warns(UserWarning, match="cast to 16 bits"):
        model.load_state_dict({name: t.half() for name, t in model.state_dict().items()})
    assert_bitwise(scale_state(model), scale_state(convert(mlp(), "delayed")))


def test_later_steps_neither_rebuild_the_table_nor_read_its_counters(monkeypatch):
    layer = Float8Linear(4, 4, recipe="delayed")
    for _ in range(2):
        layer(torch.ones(2, 4)).sum().backward()
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "tolist", lambda _: pytest.fail("it would stall a GPU"))
        patch.setattr(ScaleTable, "_flatten", lambda *_: pytest.fail("it was rebuilt"))
        layer(torch.ones(2, 4)).sum().backward()
    assert counters(layer)["input"] == 3
