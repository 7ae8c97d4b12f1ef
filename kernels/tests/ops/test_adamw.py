import math

import pytest
import torch
from samples import DTYPES, assert_same_bits, off_by_one, weights

from fewbits.kernels import adamw_moment, adamw_step_, backend, encode_adamw_moment

OPTIONS = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}


def moments_for(param):
    return torch.zeros_like(param, dtype=torch.uint8), torch.zeros_like(param, dtype=torch.bfloat16)


def run(param, grads, **options):
    moments = moments_for(param)
    for step, grad in enumerate(grads, 1):
        noise = step * 0xFFFF9E37
        adamw_step_(param, grad, *moments, step=step, noise=noise, **(OPTIONS | options))
    return param, *moments


@pytest.mark.bochs
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_l2_decay_reaches_every_lane(path, dtype):
    theirs = torch.ones(256, dtype=torch.float64)
    theirs.grad = torch.zeros_like(theirs)
    optimizer = torch.optim.Adam([theirs], **OPTIONS)
    for _ in range(50):
        optimizer.step()
    ones = torch.ones(256, dtype=dtype)
    param, _, _ = run(ones.clone(), [ones * 0] * 50, decoupled=False)
    torch.testing.assert_close(param.double(), theirs, rtol=0, atol=0.1)  # from 1 to 0.54


@pytest.mark.bochs
@pytest.mark.parametrize("decoupled", [True, False])
@pytest.mark.parametrize("maximize", [True, False])
def test_a_step_from_the_same_moments_is_torchs(path, decoupled, maximize):
    switches = {"decoupled": decoupled, "maximize": maximize}
    param, codes, squares = run(weights(99), [weights(99, seed=1)], **switches)
    theirs = param.double()
    kind = torch.optim.AdamW if decoupled else torch.optim.Adam
    optimizer = kind([theirs], maximize=maximize, **OPTIONS)
    state = optimizer.state[theirs]
    state["step"] = torch.tensor(1.0)
    state["exp_avg"], state["exp_avg_sq"] = adamw_moment(codes, squares).double(), squares.double()
    theirs.grad = weights(99, seed=2).double()
    optimizer.step()
    adamw_step_(param, theirs.grad.float(), codes, squares, step=2, noise=1, **OPTIONS, **switches)
    torch.testing.assert_close(param, theirs.float(), rtol=3e-7, atol=1e-8)
    # Each moment went to one of its two neighbours.
    torch.testing.assert_close(squares.double(), state["exp_avg_sq"], rtol=2**-7, atol=0)
    step = state["exp_avg"].abs() / 8 + squares.double().sqrt() * 2**-8
    assert ((adamw_moment(codes, squares) - state["exp_avg"]).abs() <= step).all()


@pytest.mark.native
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [5, 4096, 66_000])
def test_steps_give_the_references_bits(path, dtype, size):
    spread = 10 ** torch.linspace(-30, 30 if dtype != torch.float16 else 2, size)
    grads = [(weights(size, seed=seed) * spread).to(dtype) for seed in (1, 2)]
    grads[0][:3] = torch.tensor([math.inf, -math.nan, 0])
    start = weights(size, dtype=dtype)
    actual = run(off_by_one(start) if size == 5 else start.clone(), grads)
    with backend("reference"):
        expected = run(start, grads)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bits(ours, theirs)
    assert actual[0][:2].isnan().all()
    assert all(tensor[2:].isfinite().all() for tensor in actual)


def assorted_tensors():
    """More than one CUDA launch takes, and one that the CPU's tasks cut, at no multiple of 64."""
    sizes = [*range(67), 2048, 2049, 66_000, 130, 1]
    params = [weights(size, seed=size) for size in sizes]
    params += [weights(77, dtype=dtype) for dtype in DTYPES[1:]]
    params += weights(5, 9).T, off_by_one(weights(99)), weights(1)[0]
    params += [params[-4]]  # the fp16 one, again
    grads = [weights(p.numel(), seed=i).view(p.shape).to(p.dtype) for i, p in enumerate(params)]
    return params, grads, *zip(*map(moments_for, params), strict=True)


def test_a_list_gets_the_bits_of_its_tensors_stepped_one_by_one(path):
    actual, expected = assorted_tensors(), assorted_tensors()
    noises = [0xFFFFFF00 + 9 * i for i in range(len(actual[0]))]
    for step in 1, 2:
        adamw_step_(*actual, step=step, noise=noises, **OPTIONS)
        with backend("reference"):
            for *tensors, noise in zip(*expected, noises, strict=True):
                adamw_step_(*tensors, step=step, noise=noise, **OPTIONS)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bits(*(torch.cat([t.flatten() for t in each]) for each in (ours, theirs)))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_rounding_has_no_bias(device, dtype):
    size = 1 << 16
    ones = torch.ones(size, dtype=dtype, device=device)
    param, codes, squares = run(ones.clone(), [ones * 3], lr=1e-4, weight_decay=0.0)
    for values, mean in (param, 1 - 1e-4), (adamw_moment(codes, squares), 0.3), (squares, 0.009):
        assert len(values.unique()) == 2
        assert abs(values.double().mean() - mean) < 4 * values.double().std() / size**0.5


def test_a_strided_parameter_is_stepped_in_place(device):
    param, grad = weights(2, 9, 7).to(device)
    expected = run(param.T.contiguous(), [grad.T])
    version = param._version
    for ours, theirs in zip(run(param.T, [grad.T]), expected, strict=True):
        assert_same_bits(ours.contiguous(), theirs)
    assert param._version > version


def test_a_moment_survives_its_encoding():
    _, codes, squares = run(weights(500), [weights(500, seed=1), weights(500, seed=2)])
    assert torch.equal(encode_adamw_moment(adamw_moment(codes, squares), squares), codes)


def test_mismatched_tensors_change_nothing():
    param = torch.ones(4)
    with pytest.raises(ValueError, match=r"first moment must be torch.uint8 of shape \(4,\)"):
        adamw_step_(param, param, *moments_for(param[:3]), step=1, noise=0, **OPTIONS)
    with pytest.raises(ValueError, match="a step of 1 or more"):
        adamw_step_(param, param, *moments_for(param), step=0, noise=0, **OPTIONS)
    moments = zip(moments_for(param), moments_for(param[:3]), strict=True)
    with pytest.raises(ValueError, match="first moment must be"):
        adamw_step_([param] * 2, [param] * 2, *moments, step=1, noise=[0, 0], **OPTIONS)
    with pytest.raises(ValueError, match=r"as many .* not \[2, 2, 1, 1, 1\]"):
        adamw_step_([param] * 2, [param] * 2, *moments_for(param), step=1, noise=0, **OPTIONS)
    assert (param == 1).all()


def test_tensors_that_change_between_steps_are_checked_again():
    param, grad = weights(2, 4, 4)
    _, codes, squares = run(param, [grad])
    expected = param.T.contiguous(), grad, codes.clone(), squares.clone()
    param.data = param.data.T
    for tensors in expected, (param, grad, codes, squares):
        adamw_step_(*tensors, step=2, noise=0, **OPTIONS)
    assert_same_bits(param.contiguous(), expected[0])
    squares.data = squares.data[:2]
    with pytest.raises(ValueError, match="second moment must be"):
        adamw_step_(param, grad, codes, squares, step=3, noise=0, **OPTIONS)


@pytest.mark.parametrize("devices", [("cpu", "meta"), ("meta", "cpu")])
def test_a_meta_parameter_does_not_stop_the_others_in_silence(devices):
    params = [torch.ones(2, device=device) for device in devices]
    moments = zip(*map(moments_for, params), strict=True)
    with pytest.raises(ValueError, match="on the meta device"):
        adamw_step_(params, params, *moments, step=1, noise=[0, 0], **OPTIONS)


def test_the_op_passes_opcheck(device):
    param, grad = weights(2, 9).to(device)
    tensors = param, grad, *moments_for(param)
    arguments = *([t.clone(), t[:4].clone()] for t in tensors), [0.5] * 9, [7, 8]
    torch.library.opcheck(torch.ops.fewbits.adamw_step.default, arguments)
