"""Layers in FP4. The tests marked in_fp4_too cover what they share with FP8."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_bitwise, batch, gradients, loss_of, mlp, train
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from fewbits.kernels import Scheme, cast_fp4, dequantize_blocks
from fewbits.kernels import _direct as direct
from fewbits.scaling_meta import Float8Linear, FP4Recipe, HealthMonitor, convert, report
from fewbits.scaling_meta._linear import matmul

each_format = pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SIGNS = torch.tensor([1.0, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
SYLVESTER = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
HADAMARD = (SIGNS[:, None] * SYLVESTER / 4).double()


def rounded(x, name, square=False):
    """The published recipe in fp64, block by block."""
    out, width = x.detach().double().cpu().clone(), 16 if name == "nvfp4" else 32
    unit = out.abs().max() / (448 * 6)
    for band in out.split(width if square else 1):
        for block in band.split(width, 1):
            scale = block.abs().max() / 6
            if name == "nvfp4":
                scale = (scale / unit).to(torch.float8_e4m3fn).double() * unit
            else:
                scale = scale.log2().ceil().exp2()
            nearest = GRID[(block.abs()[..., None] / scale - GRID).abs().argmin(-1)]
            block.copy_(nearest * scale * block.sign())
    return out


def rotated(x):
    lines = nn.functional.pad(x.detach().double().cpu().T, (0, -len(x) % 16))
    return (lines.unflatten(1, (-1, 16)) @ HADAMARD).flatten(1)


def assert_product(actual, a, b, bias=0):
    """fp32 operands and sums, which are then rounded to the dtype once."""
    exact, size = a @ b.T + bias, a.abs() @ b.abs().T + abs(bias)
    bound = size * (a.shape[1] + 8) * 2**-24
    bound += torch.finfo(actual.dtype).eps / 2 * (exact.abs() + bound + 2**-14)
    assert ((actual.cpu() - exact).abs() <= bound).all(), "an element is beyond the bound"


def check_three_matmuls(recipe, tokens, features, outputs, dtype, device):
    """The operands are fp32 even where the results are not, so that no value is a tie."""
    torch.manual_seed(tokens)
    layer = Float8Linear(features, outputs, recipe=recipe, device=device)
    x = torch.randn(tokens, features, device=device, requires_grad=True)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        out = layer(x)
    cast, weight = partial(rounded, name=recipe.format), layer.weight
    bias = layer.bias.detach().to(dtype).double().cpu()
    assert_product(out, cast(x), cast(weight, square=recipe.square_weights), bias)
    if dtype == torch.float32:
        out.backward(grad := torch.randn_like(out))
        turned = rotated if recipe.hadamard else torch.t
        assert_product(x.grad, cast(grad), cast(weight.T, square=recipe.square_weights))
        assert_product(weight.grad, cast(turned(grad)), cast(turned(x)))


@each_format
@pytest.mark.parametrize("off", [{}, {"square_weights": False}, {"hadamard": False}], ids=str)
def test_all_three_matmuls_follow_the_recipe(name, off, device):
    recipe = FP4Recipe(name, stochastic_rounding=False, **off)
    check_three_matmuls(recipe, 40, 50, 35, torch.float32, device)


@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_narrow_output_is_rounded_only_once(name, dtype, device):
    check_three_matmuls(FP4Recipe(name), 40, 50, 35, dtype, device)


@each_format
@settings(max_examples=8)
@given(st.tuples(*[st.sampled_from([1, 3, 16, 33])] * 3))
def test_any_small_shape_follows_the_recipe(name, device, shape):
    check_three_matmuls(FP4Recipe(name, stochastic_rounding=False), *shape, torch.float32, device)


@each_format
def test_the_mean_of_the_gradients_converges_on_the_exact_ones(name):
    """The operands that are rounded to nearest hold FP4 values, so that they are exact."""
    layer, grad = Float8Linear(32, 32, False, recipe=name), torch.randn(32, 32)
    layer.weight.data = rounded(layer.weight, name, square=True).float()
    lines = rounded(torch.randn(32, 32), name).unflatten(1, (-1, 16)) @ HADAMARD.T
    x = lines.flatten(1).T.float().requires_grad_()
    exact, out = torch.stack([grad @ layer.weight.detach(), grad.T @ x.detach()]), layer(x)
    draws = [torch.autograd.grad(out, (x, layer.weight), grad, True) for _ in range(225)]
    errors = torch.stack([torch.stack(pair) for pair in draws]) - exact
    for count in 25, 225:
        shrunk = errors[:count].mean(0).norm(dim=(1, 2)) / errors[0].norm(dim=(1, 2))
        assert (shrunk < 1.2 / math.sqrt(count)).all()


def test_the_noise_depends_on_seed_layer_and_step_and_not_on_torchs_generator():
    def twins(seed):
        return convert(nn.Sequential(mlp()[:1], mlp()[:1]), "nvfp4", seed=seed)

    def first_gradients(model):
        x = batch(0).expand(2, -1, -1, -1).clone().requires_grad_()
        sum(layer(part).sin().sum() for layer, part in zip(model, x, strict=True)).backward()
        return x.grad

    model, same, other = twins(1), twins(1), twins(2)
    before, first = torch.get_rng_state(), first_gradients(model)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(99)
    assert_bitwise(first_gradients(same), first)
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first_gradients(other), first)
    assert not torch.equal(first_gradients(model), first)


def test_each_call_of_a_shared_layer_has_its_own_noise():
    layer, x = Float8Linear(20, 20, recipe="nvfp4"), batch(0)
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    sum(layer(each).sin().sum() for each in inputs).backward()
    assert not torch.equal(inputs[0].grad, inputs[1].grad)


def steps_of(model):
    return [int(t) for name, t in model.state_dict().items() if name.endswith("scaling_step")]


@pytest.mark.parametrize("reentrant", [False, True])
def test_only_backward_passes_count_and_they_count_for_unused_layers_too(reentrant):
    model = convert(nn.ModuleList([mlp(), mlp()]), "nvfp4")
    model[0](batch(0))
    assert steps_of(model) == [0] * 4
    run = partial(checkpoint, model[0], use_reentrant=reentrant)
    run(run(batch(0).requires_grad_())).sum().backward()
    assert steps_of(model) == [1] * 4
    convert(model[0], "nvfp4")
    model[1](batch(0)).sum().backward()
    assert steps_of(model) == [1, 1, 2, 2]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_carries_on_alike_and_apart(clone):
    model = convert(mlp(), "nvfp4", seed=3)
    twin = clone(train(model, torch.optim.SGD(model.parameters(), 0.1), [0]))
    for each in model, twin:
        train(each, torch.optim.SGD(each.parameters(), 0.1), [1, 2])
    assert_bitwise(twin.state_dict(), model.state_dict())
    assert steps_of(model) == [3, 3]


@pytest.mark.parametrize("assign", [False, True])
def test_plain_weights_load_strictly_and_start_the_count_again(assign):
    expected, used = convert(mlp(), "nvfp4"), convert(mlp(1), "nvfp4")
    loss_of(expected, 0).backward()
    loss_of(used, 0).backward()
    empty = convert(mlp(), "nvfp4").to("meta")
    for model in used, empty if assign else empty.to_empty(device="cpu"):
        model.zero_grad()
        model.load_state_dict(mlp().state_dict(), assign=assign)
        loss_of(model, 0).backward()
        assert_bitwise(gradients(model), gradients(expected))


def test_a_damaged_step_is_refused():
    layer = Float8Linear(2, 2, recipe="nvfp4")
    for step in torch.tensor(-1), torch.tensor(math.nan), torch.tensor([1, 2]):
        with pytest.raises(RuntimeError, match="is damaged: scaling_step"):
            layer.load_state_dict(layer.state_dict() | {"scaling_step": step})


@each_format
def test_saved_activations_are_under_30_percent_of_bf16(name):
    layer, saved = Float8Linear(256, 8, dtype=torch.bfloat16, recipe=name), []
    x = torch.randn(250, 256, dtype=torch.bfloat16)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x)
    size = sum(t.untyped_storage().nbytes() for t in saved if t is not layer.weight)
    assert 0.25 * x.nbytes < size <= 0.3 * x.nbytes


def test_the_monitor_and_the_report_describe_fp4():
    layer = Float8Linear(16, 16, recipe=FP4Recipe(hadamard=False))
    x = torch.tensor([[3.0] * 12 + [0.1] * 4])
    with HealthMonitor(layer) as health:
        layer(x).backward(x)
    for role in "input", "ograd":
        measures = health.history()["", role]
        assert measures["flushed"] <= 0.25
        torch.testing.assert_close(measures["scale"], torch.tensor([2.0]))
    assert health.history()["", "input"]["flushed"] == 0.25
    assert report(layer).recipes == {"": "nvfp4-no-hadamard"}
    assert report(layer).paths[""].endswith("FP4 products need an NVIDIA GPU of sm_100 or later")


def test_compiled_code_takes_any_number_of_tokens_and_draws_eagers_noise():
    torch.compiler.reset()
    eager, layer = (convert(mlp()[0], "nvfp4") for _ in range(2))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in (35, "default"), (50, "fail_on_recompile"):
        x = torch.randn(tokens, 20)
        with torch.compiler.set_stance(stance):
            for run in eager, compiled:
                run(x).square().sum().backward()
    assert_bitwise(layer.weight.grad, eager.weight.grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_torch_accepts_the_emulated_matmul_for_a_gpu(dtype, monkeypatch):
    monkeypatch.setattr(matmul, "_architecture", lambda _: 90)
    monkeypatch.setattr(direct, "dequantize", lambda dtype, x: dequantize_blocks(x, dtype=dtype))
    with FakeTensorMode():
        a, b = (cast_fp4(torch.empty(n, 40, device="cuda"), Scheme.parse("nvfp4")) for n in (3, 5))
        out = matmul.decoded_mm(a, b, torch.empty(5, dtype=dtype, device="cuda"), dtype)
    assert (out.shape, out.dtype) == ((3, 5), dtype)
