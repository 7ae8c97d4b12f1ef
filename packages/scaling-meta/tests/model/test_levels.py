import warnings

import pytest
import torch
from support import assert_bitwise, gradients, loss_of, mlp, train
from torch import nn

from fewbits.scaling_meta import AdamW, clip_grad_norm_, convert, initialize, report


def groups_of(model):
    return [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[2].parameters()}]


def test_o1_converts_the_model_and_keeps_any_optimizer():
    model = mlp()
    optimizer = torch.optim.SGD(groups_of(model), 0.1)
    assert initialize(model, optimizer) == (model, optimizer)
    assert type(optimizer) is torch.optim.SGD
    assert report(model).recipes == {"0": "delayed", "2": "delayed"}
    assert report(initialize(convert(mlp(), "block"))[0]).recipes["0"] == "block"


def test_it_takes_the_recipes_and_the_skip_that_convert_takes():
    assert report(initialize(mlp(), recipe={"2": "block"})[0]).recipes == {"2": "block"}
    for skip in iter(["0"]), lambda name, _: name == "0":
        assert report(initialize(mlp(), skip=skip)[0]).recipes == {"2": "delayed"}


@pytest.mark.parametrize("fused", [None, True])
def test_o2_keeps_groups_and_a_scheduler_made_earlier(fused):
    results = []
    for by_hand in True, False:
        model = mlp()
        optimizer = (AdamW if by_hand else torch.optim.AdamW)(groups_of(model), fused=fused)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.01], total_steps=9)
        assert initialize(model, optimizer, "O2")[1] is optimizer
        scaler = torch.amp.GradScaler("cpu")
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for step in range(4):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, step)).backward()
                scaler.step(optimizer), scaler.update(), scheduler.step()
        assert type(optimizer) is AdamW
        results.append((model.state_dict(), optimizer.state_dict()["state"]))
    assert_bitwise(*results)


def test_o2_applies_adams_weight_decay_to_every_weight():
    model = nn.LayerNorm(256)
    model, optimizer = initialize(
        model, torch.optim.Adam(model.parameters(), lr=1e-2, weight_decay=0.1), "O2"
    )
    for _ in range(50):
        model.weight.grad = torch.zeros_like(model.weight)
        optimizer.step()
    assert (model.weight - 0.54).abs().max() < 0.1


def test_o2_carries_on_from_adam_with_its_kind_of_weight_decay():
    models = []
    for level in "O1", "O2":
        model = mlp()
        train(model, optimizer := torch.optim.Adam(model.parameters(), weight_decay=9), range(3))
        models.append(train(*initialize(model, optimizer, level), [3]))
    torch.testing.assert_close(*(list(m.parameters()) for m in models), rtol=0, atol=1e-3 / 14)


@pytest.mark.parametrize(
    ("kind", "level", "message"),
    [
        (torch.optim.SGD, "O2", "not SGD"),
        (lambda params: torch.optim.Adam(params, amsgrad=True), "O2", "amsgrad"),
        (torch.optim.AdamW, "O3", "fully_shard first"),
        (torch.optim.AdamW, "o2", "opt_level must be"),
    ],
)
def test_a_level_that_cannot_be_had_changes_nothing(kind, level, message):
    model = mlp()
    optimizer = kind(model.parameters())
    with pytest.raises((TypeError, ValueError), match=message):
        initialize(model, optimizer, level)
    assert type(model[0]) is nn.Linear
    assert not isinstance(optimizer, AdamW)


def test_clipping_scales_the_gradients_of_fp8_layers_to_the_norm():
    model = convert(mlp(), "delayed")
    loss_of(model, 0).backward()
    before = {name: grad.clone() for name, grad in gradients(model).items()}
    norm = torch.cat([grad.flatten() for grad in before.values()]).norm()
    torch.testing.assert_close(clip_grad_norm_(model.parameters(), norm / 4), norm)
    torch.testing.assert_close(gradients(model), {name: g / 4 for name, g in before.items()})
