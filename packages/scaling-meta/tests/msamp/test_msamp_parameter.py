import copy
import io
import math
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import assert_bitwise, batch, gradients, loss_of, mlp, train
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from fewbits.scaling_meta import AdamW, convert, msamp, revert
from fewbits.scaling_meta.msamp import Dtypes, FP8Linear, LBAdamW, LinearReplacer, ScalingTensor

E4M3, HALF = Dtypes.kfloat8_e4m3, Dtypes.kfloat16


def rounded(x, qtype):
    """By torch's own cast, under the largest power of two that fits."""
    top = x.abs().max().item()
    scale = 2.0 ** math.floor(math.log2(torch.finfo(qtype.value).max / top)) if top else 1
    return (x.detach().float() * scale).to(qtype.value).float() / scale


def scaled(seed=0):
    return LinearReplacer.replace(mlp(seed), HALF)


def plain(tensors):
    return {name: tensor.float() for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (torch.optim.Adam, None),
        (lambda params: torch.optim.SGD(params, 0.1, 0.9, foreach=True), None),
        (AdamW, None),
        (LBAdamW, msamp.LBAdamWBase),
    ],
)
def test_it_trains_bitwise_as_ordinary_weights_that_are_rounded_by_hand(ours, theirs):
    model, control = scaled(), convert(mlp(), "delayed")
    train(model, ours(model.parameters()), range(3))
    optimizer, weights = (theirs or ours)(control.parameters()), [m.weight for m in control[::2]]

    def round_weights(*_):
        for weight in weights:
            weight.data = rounded(weight, HALF)
            weight.grad = None if weight.grad is None else rounded(weight.grad, E4M3)

    round_weights()
    optimizer.register_step_pre_hook(round_weights)
    optimizer.register_step_post_hook(round_weights)
    assert_bitwise(
        plain(model.state_dict()), plain(train(control, optimizer, range(3)).state_dict())
    )
    weight = model[0].weight
    assert (weight.value.dtype, weight.grad.value.dtype) == (torch.float16, torch.uint8)
    assert_bitwise(weight.value.float() * weight.meta.scale_inv, weights[0])


def test_ties_attributes_hooks_and_an_earlier_optimizer_carry_on():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)).bfloat16()
    model[1].weight = weight = model[0].weight
    weight.role, optimizer = "tied", LBAdamW([weight], 0.1, weight_decay=0)
    calls = []
    weight.register_hook(calls.append), weight.register_post_accumulate_grad_hook(calls.append)
    before = LinearReplacer.replace(model, HALF)[1].weight.float()
    assert model[0].weight is model[1].weight is weight
    assert (type(weight), weight.role) == (msamp.ScalingParameter, "tied")
    model(torch.arange(5)).square().sum().backward()
    optimizer.step()
    assert (len(calls), weight.grad.qtype) == (2, E4M3)
    torch.testing.assert_close(weight.float(), before - 0.1 * weight.grad.sign(), atol=4e-3, rtol=0)


@given(
    st.sampled_from(
        [
            lambda w: w.data[1:3, ::2].fill_(1e6),
            lambda w: w.t()[0].mul_(0.3),
            lambda w: w.view(-1).chunk(3)[1].zero_(),
            lambda w: w.detach().div_(4),
            lambda w: w.__setitem__(w > 0, 1e-3),
            lambda w: torch.add(w, w, out=w),
            lambda w: w.reshape(-1).to(torch.float32).clamp_(-0.1, 0.1),
            nn.init.eye_,
        ]
    ),
    st.sampled_from([torch.no_grad, torch.inference_mode]),
)
def test_a_write_through_any_view_reaches_the_codes(write, mode):
    weight = FP8Linear(6, 4, weight_qtype=HALF).weight
    expected = weight.detach().float()
    with mode():
        write(weight), write(expected)
    assert_bitwise(weight.float(), rounded(expected, HALF))


def test_f_linear_is_the_layer_and_other_operations_read_the_values():
    model, x = copy.deepcopy(scaled()), batch(0)
    weight, bias = model[0].weight, model[0].bias
    assert_bitwise(F.linear(x, weight=weight, bias=bias), model[0](x))
    assert not torch.equal(F.linear(x, weight), x @ weight.T)
    assert_bitwise(x @ weight.T, x @ weight.float().T)
    weight.clone().sum().backward()
    assert_bitwise(weight.grad.float(), torch.ones(48, 20))
    assert (weight == weight, weight != model[2].weight, (weight == 9).shape) == (1, 1, (48, 20))


def test_an_accumulated_gradient_keeps_growing_and_then_returns_to_fp8():
    layer = FP8Linear(2, 1, weight_qtype=HALF)
    for _ in range(20):
        layer(torch.ones(1, 2)).backward()
    assert layer.weight.grad.float().tolist() == [[20, 20]]
    layer.zero_grad(set_to_none=False)
    layer(torch.ones(1, 2)).backward()
    assert (layer.weight.grad.qtype, layer.weight.grad.float().tolist()) == (E4M3, [[1, 1]])


@pytest.mark.parametrize("clip", [msamp.clip_grad_norm_, nn.utils.clip_grad_norm_])
def test_grad_scaler_and_clipping_round_nothing_again_and_skip_an_overflow(clip):
    model, control, scaler = scaled(), scaled(), torch.amp.GradScaler("cpu")
    optimizer = LBAdamW(model.parameters())
    scaler.scale(loss_of(model, 0)).backward()
    scaler.unscale_(optimizer)
    loss_of(control, 0).backward()
    grads = plain(gradients(control))
    norm = torch.cat([grad.flatten() for grad in grads.values()]).norm()
    torch.testing.assert_close(clip(model.parameters(), 0.01), norm)
    expected = {name: grad * 0.01 / (norm + 1e-6) for name, grad in grads.items()}
    torch.testing.assert_close(plain(gradients(model)), expected, rtol=1e-5, atol=0)
    scaler.update()
    model[0].weight.grad[0, 0] = math.inf
    scaler.step(optimizer), scaler.update()
    assert_bitwise(model[0].weight.float(), control[0].weight.float())
    assert scaler.get_scale() == 2**15


def test_the_window_shows_each_input_at_once_and_forgets_it_sixteen_steps_later():
    layer, sizes = FP8Linear(2, 1, weight_qtype=HALF), [64.0, 0.0, math.inf] + [1.0] * 14
    meta, window = layer.scaling_metas["input"], [0.0] * 16
    for size in sizes:
        window = [size if size < math.inf else 0, *window[:-1]]
        scale, outputs = meta.scale.item(), [layer(torch.full((1, 2), size / n)) for n in (1, 2)]
        assert (meta.amax.tolist(), meta.scale) == (window, scale)
        sum(outputs).backward()
        assert (meta.amax.tolist(), meta.scale) == (window, 256 / max(window))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
        lambda model: lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=True),
        DistributedDataParallel,
    ],
)
def test_wrappers_leave_the_bits_alone(wrap, world):
    model, control = scaled(), scaled()
    train(model, LBAdamW(model.parameters()), range(2), wrap(model))
    train(control, LBAdamW(control.parameters()), range(2))
    assert_bitwise(plain(model.state_dict()), plain(control.state_dict()))


def test_casts_keep_the_parameter_and_its_qtype():
    model = scaled()
    loss_of(model, 0).backward()
    weight, optimizer = model[0].weight, LBAdamW(model.parameters())
    before = weight.float().bfloat16()
    assert model.bfloat16()[0].weight is weight
    assert_bitwise(weight.float(), before.float())
    train(model, optimizer, [1])
    assert (weight.qtype, weight.dtype, weight.grad.dtype) == (HALF, *[torch.bfloat16] * 2)
    finer = weight.float()
    assert not torch.equal(finer, finer.bfloat16().float())
    assert_bitwise(model.float()[0].weight.float(), finer)
    assert weight.to("meta").value.is_meta


def test_files_hold_plain_tensors_and_copies_hold_scaled_ones():
    model, optimizer = msamp.initialize(scaled(), None, "O2")
    train(model, optimizer, [0])
    torch.save(states := (model.state_dict(), optimizer.state_dict()), stream := io.BytesIO())
    weights, moments = torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
    assert type(weights["0.weight"]) is torch.Tensor
    assert moments["state"][0]["exp_avg_value"].dtype == torch.uint8
    assert type(copy.deepcopy(states)[1]["state"][1]["exp_avg"]) is ScalingTensor
    model[0].weight.requires_grad_(False).role = "frozen"
    for twin in pickle.loads(pickle.dumps(model[0])), LinearReplacer.replace(model[0]):
        assert (twin.weight.role, twin.weight.requires_grad) == ("frozen", False)
        assert_bitwise(twin.weight.value, model[0].weight.value)
        twin.weight.zero_()
        assert_bitwise(model[0].weight.float(), weights["0.weight"])


def assigned(model):
    model.load_state_dict(mlp().state_dict(), assign=True)
    return model


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: F.linear(batch(0), m[0].weight.clone()), "no FP8 layer holds"),
        (lambda m: torch.compile(m, backend="eager")(batch(0)), "cannot trace"),
        (lambda m: loss_of(revert(m), 0), "reverted model"),
        (lambda m: loss_of(assigned(m), 0), "no longer a ScalingParameter"),
        (lambda m: loss_of(LinearReplacer.replace(m, E4M3), 0).backward(), "lose most updates"),
        (lambda m: loss_of(DistributedDataParallel(m, find_unused_parameters=True), 0), "skips"),
        (lambda m: nn.utils.vector_to_parameters(torch.ones(9999), m.parameters()), "buffer"),
        (lambda m: dist.reduce(m[0].weight.data, 0), "take part in c10d::reduce_"),
        (lambda m: m[0].weight.data.t_(), "run aten::t_"),
        (lambda m: m.share_memory(), "shared memory"),
        (lambda m: m[0].weight.data_ptr(), "address"),
        (lambda m: msamp.ScalingParameter(m[0].bias), "takes a ScalingTensor"),
    ],
)
def test_what_cannot_work_is_refused(call, message, world):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        call(scaled())


def test_weights_that_cannot_be_scaled_leave_the_model_as_it_was(world):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    wrapper = DistributedDataParallel(model[1])
    with pytest.raises(RuntimeError, match="held by DDP"):
        LinearReplacer.replace(model, HALF)
    assert [type(m.weight) for m in (model[0], wrapper.module)] == [nn.Parameter] * 2
    model[1].weight, model[1].use_fp32_linear = model[0].weight, True
    with pytest.raises(ValueError, match="'1' is to stay in high precision"):
        LinearReplacer.replace(model, HALF)
    assert type(model[0]) is nn.Linear
