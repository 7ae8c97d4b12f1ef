import copy
import hashlib
import pickle

import pytest
import torch
from support import assert_bitwise, loss_of, mlp, train
from torch import nn

from fewbits.kernels import adamw_step_
from fewbits.scaling_meta import AdamW


def descend(kind, grads, dtype=torch.float32, **options):
    param = nn.Parameter(torch.ones_like(grads[0], dtype=dtype))
    optimizer = kind([param], **options)
    for grad in grads:
        param.grad = grad.to(dtype)
        optimizer.step()
    return param.detach(), optimizer.state[param]


@pytest.mark.parametrize("options", [{}, {"betas": (0.95, 0.9), "maximize": True, "eps": 1e-3}])
def test_each_element_follows_torch_whatever_its_neighbours_are(options, device):
    sizes = 10 ** torch.empty(4096).uniform_(-15, 15)
    grads = ((1 + torch.randn(200, 4096) / 2) * sizes).to(device)
    ours, state = descend(AdamW, grads, **options)
    theirs, _ = descend(torch.optim.AdamW, grads, **options)
    # Both have moved by up to 0.2.
    assert (ours - theirs).abs().max() < 0.06
    assert (ours - theirs).std() < 0.01
    assert (ours - theirs).mean().abs() < 5e-4
    assert sum(tensor.nbytes for tensor in state.values()) <= 3.01 * 4096


def test_gradients_from_the_least_to_the_largest_float_keep_everything_finite(device):
    exponents = torch.empty(50, 512).uniform_(-149, 127)
    ours, state = descend(AdamW, (2**exponents * torch.randn(50, 512).sign()).to(device))
    assert (ours - 1).abs().max() < 50 * 4e-3
    assert state["exp_avg_sq"].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_updates_below_half_a_step_of_a_16_bit_parameter_add_up(dtype, device):
    grads = torch.ones(100, 4096, device=device)
    ours, _ = descend(AdamW, grads, dtype, lr=1e-4, weight_decay=0)
    assert ours.float().mean().item() == pytest.approx(0.99, abs=4e-4)


def test_the_second_moment_decays_though_each_decay_is_below_its_precision():
    grads = torch.cat([torch.ones(1, 4096), torch.zeros(500, 4096)])
    squares = descend(AdamW, grads)[1]["exp_avg_sq"].float()
    assert squares.mean().item() == pytest.approx(1e-3 * 0.999**500, rel=0.01)


def test_the_seed_alone_decides_the_rounding():
    grads, before = torch.randn(5, 999), torch.get_rng_state()
    first, again, other = (descend(AdamW, grads, seed=seed)[0] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_closure_groups_and_parameters_without_gradients():
    model = mlp()
    groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": [model[2].weight]}]
    optimizer = AdamW([*groups, {"params": [idle := nn.Parameter(torch.ones(2))]}])
    assert optimizer.step(lambda: loss_of(model, 0).backward() or 7) == 7
    assert torch.equal(model[0].weight, mlp()[0].weight)
    assert not torch.equal(model[2].weight, mlp()[2].weight)
    assert idle not in optimizer.state


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_parameters_that_are_stepped_together_get_the_bits_of_format_1(device):
    dtypes = [torch.float32, torch.bfloat16, torch.float16] * 3
    params = [torch.randn(n, 7, device=device).to(dtype) for n, dtype in enumerate(dtypes)]
    groups = [{"params": params[:6]}, {"params": [*params[6:], params[7]], "lr": 0.1}]
    optimizer = AdamW(groups, seed=-4)
    copies = {p: (p.clone(), (p * 0).byte(), torch.zeros_like(p).bfloat16()) for p in params}
    steps = dict.fromkeys(params, 0)
    for turn in range(3):
        for index, param in enumerate(params):  # so their steps drift apart
            param.grad = None if (index + turn) % 4 == 0 else torch.randn_like(param)
        optimizer.step()
        for index, (param, group) in enumerate((p, g) for g in groups for p in g["params"]):
            if param.grad is not None:
                steps[param] += 1
                digest = hashlib.blake2b(f"-4 {index} {steps[param]}".encode(), digest_size=4)
                options = {name: group[name] for name in ("lr", "betas", "eps", "weight_decay")}
                options |= {
                    "step": steps[param],
                    "noise": int.from_bytes(digest.digest(), "little"),
                }
                adamw_step_(copies[param][0], param.grad, *copies[param][1:], **options)
    for param in params:
        step, *moments = optimizer.state[param].values()
        assert_bitwise((param, *moments), copies[param])
        assert step == steps[param]


def test_groups_that_differ_in_any_option_keep_it():
    changes = [{"lr": 0.1}, {"betas": (0.5, 0.9)}, {"eps": 1.0}, {"weight_decay": 0.5}, {"seed": 1}]
    changes += {"maximize": True}, {"decoupled_weight_decay": False}, {"bias_correction": False}
    for change in changes:
        results = []
        for other in change, {}:
            params = [torch.ones(99), torch.ones(99)]
            optimizer = AdamW([{"params": params[:1], **other}, {"params": params[1:], **change}])
            for scale in 1, 3:
                params[0].grad = params[1].grad = torch.linspace(-1, 2, 99) * scale
                optimizer.step()
            results.append(params[1])
        assert_bitwise(*results)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_carries_on_bitwise(clone):
    model = mlp().half()
    original = model, AdamW(model.parameters(), seed=3)
    train(*original, range(2))
    twin = clone(original)
    assert_bitwise(*(train(*pair, range(2, 4)).state_dict() for pair in (original, twin)))


def test_torchs_state_dict_loads():
    theirs, ours = mlp(), mlp()
    reference = torch.optim.AdamW(theirs.parameters(), 1e-3)
    ours.load_state_dict(train(theirs, reference, range(5)).state_dict())
    optimizer = AdamW(ours.parameters(), 1.0)
    optimizer.load_state_dict(reference.state_dict())
    train(ours, optimizer, [5]), train(theirs, reference, [5])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-3 / 14)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state["param_groups"][0].update(format=2), "in format 2"),
        (lambda state: state["param_groups"][0].update(amsgrad=True), "amsgrad"),
        (lambda state: state["state"][3].pop("exp_avg_sq"), "is not Adam's"),
        (lambda state: state["state"][3].update(exp_avg_sq=torch.ones(1)), r"shape \(1,\)"),
    ],
)
def test_a_bad_state_dict_changes_nothing(damage, message):
    model = mlp()
    train(model, optimizer := AdamW(model.parameters()), [0])
    bad = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, [1])
    before = copy.deepcopy(optimizer.state_dict())
    damage(bad)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(bad)
    assert_bitwise(optimizer.state_dict(), before)


@pytest.mark.parametrize(
    "options", [{"lr": -1}, {"betas": (0.9, 1)}, {"amsgrad": True}, {"eps": float("nan")}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        AdamW(mlp().parameters(), **options)


def test_a_sparse_gradient_is_refused_before_any_parameter_moves():
    model = nn.ModuleList([nn.Linear(2, 2), nn.Embedding(3, 2, sparse=True)])
    model[0](model[1](torch.arange(3))).sum().backward()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="sparse"):
        AdamW(model.parameters()).step()
    assert_bitwise(model.state_dict(), before)


def test_a_compiled_step_is_the_eager_one_bitwise():
    models = []
    for wrap in lambda f: f, torch.compile(backend="aot_eager"):
        optimizer = AdamW((model := mlp()).parameters())
        loss_of(model, 0).backward()
        wrap(optimizer.step)()
        models.append(model.state_dict())
    assert_bitwise(*models)
