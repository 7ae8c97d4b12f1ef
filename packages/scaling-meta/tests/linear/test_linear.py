import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fp8_accumulation import accumulation_bound
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_bitwise, gradients, in_fp4_too, loss_of, mlp, scale_state, train
from torch import nn

from fewbits.scaling_meta import Float8Linear, convert
from fewbits.scaling_meta._linear import matmul, ops

E4, E5 = torch.float8_e4m3fn, torch.float8_e5m2
# The block of activations and gradients, the block of weights, and the gradients' format.
DEFINITIONS = {
    "delayed": ((0, 0), (0, 0), E5),
    "current": ((0, 0), (0, 0), E5),
    "rowwise": ((1, 0), (1, 0), E4),
    "block": ((1, 128), (128, 128), E4),
    "mxfp8": ((1, 32), (1, 32), E4),
}


def rounded(x, block, dtype=E4):
    out = x.detach().double().cpu().clone()
    for band in out.split(block[0] or len(out)):
        for part in band.split(block[1] or out.shape[1], 1):
            scale = 2.0 ** math.floor(math.log2(torch.finfo(dtype).max / part.abs().max()))
            part.copy_((part * scale).float().to(dtype).double() / scale)
    return out


def assert_matmul(actual, a, b, dtype, bias=0.0, fp8_cores=False):
    """An fp32 sum, rounded once. A GPU keeps fewer bits, and may round before it adds a bias."""
    exact, size = a @ b.T + bias, a.abs() @ b.abs().T + abs(bias)
    eps = torch.finfo(dtype).eps
    bound = size * (a.shape[1] + 2) * 2**-24
    if fp8_cores:
        bound += accumulation_bound(a, b)
        bound += eps / 2 * ((a @ b.T).abs() + bound + 2**-14)
    elif actual.is_cuda:
        bound = size * (2**-10 + eps)
    bound += eps / 2 * (exact.abs() + bound + 2**-14)
    assert ((actual.cpu() - exact).abs() <= bound).all(), "an element is beyond the bound"


def check_three_matmuls(recipe, tokens, features, outputs, dtype, device):
    layer = Float8Linear(features, outputs, recipe=recipe, dtype=dtype, device=device)
    x, grad = (
        (torch.randn(tokens, n) * torch.randn(tokens, n).exp() ** 2 / 64).to(device, dtype)
        for n in (features, outputs)
    )
    out = layer(x.requires_grad_())
    out.backward(grad)
    block, weight_block, grad_dtype = DEFINITIONS[recipe]
    weight, bias = layer.weight, layer.bias.detach().double().cpu()
    assert out.dtype == x.grad.dtype == weight.grad.dtype == dtype
    fp8_cores = matmul.tensor_core_obstacle(recipe, x.device, dtype) is None
    check = partial(assert_matmul, dtype=dtype, fp8_cores=fp8_cores)
    check(out, rounded(x, block), rounded(weight, weight_block), bias=bias)
    check(x.grad, rounded(grad, block, grad_dtype), rounded(weight.T, weight_block))
    check(weight.grad, rounded(grad.T, block, grad_dtype), rounded(x.T, block))
    assert_matmul(layer.bias.grad, torch.ones(1, tokens).double(), grad.T.double().cpu(), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_all_three_matmuls_follow_the_recipe(recipe, dtype, device):
    check_three_matmuls(recipe, 140, 150, 133, dtype, device)


@settings(max_examples=10)
@given(st.tuples(*[st.sampled_from([1, 3, 16, 33])] * 3))
def test_any_small_shape_follows_the_recipe(recipe, device, shape):
    check_three_matmuls(recipe, *shape, torch.float32, device)


@pytest.mark.parametrize("shape", [(0, 20), (2, 0, 20), (20,), (3, 20)])
@in_fp4_too
def test_no_tokens_and_zeros_give_no_nan(recipe, shape, device):
    layer = Float8Linear(20, 7, recipe=recipe, device=device)
    x = torch.zeros(shape, device=device, requires_grad=True)
    for _ in range(2):
        out = layer(x)
        (out * 0).sum().backward()
    assert_bitwise(out, F.linear(x, layer.weight, layer.bias))
    assert not any(grad.any() for grad in (x.grad, layer.weight.grad, layer.bias.grad))
    assert all(tensor.isfinite().all() for tensor in layer.state_dict().values())


@pytest.mark.parametrize("value", [math.nan, math.inf])
@in_fp4_too
def test_a_value_that_is_not_finite_is_never_hidden(recipe, value, device):
    layer = Float8Linear(200, 200, recipe=recipe, device=device)
    x = torch.randn(4, 200, device=device, requires_grad=True)
    layer(x).sum().backward()
    before, bad = scale_state(layer), torch.ones_like(x)
    bad[2, 150] = value
    assert layer(bad)[2].isnan().all()
    layer(x).backward(bad)
    assert x.grad[2].isnan().all()
    assert layer.weight.grad[150].isnan().all()
    after = scale_state(layer)
    assert all(torch.equal(after[name], before[name]) for name in before if "grad" in name)
    assert all(tensor.isfinite().all() for tensor in after.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_sets_the_output_dtype_alone(recipe, dtype, device):
    layer, x = Float8Linear(32, 16, False, device, recipe=recipe), torch.randn(5, 32, device=device)
    with torch.autocast(device.type, dtype):
        out = layer(x.requires_grad_())
    out.sum().backward()
    assert (out.dtype, x.grad.dtype, layer.weight.grad.dtype) == (dtype, x.dtype, x.dtype)
    block, weight_block, _ = DEFINITIONS[recipe]
    assert_matmul(out, rounded(x, block), rounded(layer.weight, weight_block), dtype)


def saved_bytes(layer, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x)
    return sum(t.nbytes for t in saved if t.data_ptr() != layer.weight.data_ptr())


def test_activations_are_saved_in_8_bits_and_not_at_all_for_a_frozen_weight(recipe):
    layer = nn.Linear(256, 256, dtype=torch.bfloat16)
    x = torch.randn(256, 256, dtype=torch.bfloat16, requires_grad=True)
    plain = saved_bytes(layer, x)
    assert 0.5 * plain < saved_bytes(convert(layer, recipe), x) <= 0.55 * plain
    assert saved_bytes(layer.requires_grad_(False), x) < 100


@in_fp4_too
def test_compiled_training_is_eager_training_bitwise(recipe, device):
    torch.compiler.reset()
    models = []
    for compiles in False, True:
        model = convert(mlp().to(device), recipe)
        model[1] = nn.ReLU()  # which the compiler cannot round differently
        for layer in model[0], model[2]:
            layer.bias = None
        backend = "inductor" if recipe == "delayed" else "aot_eager"
        run = torch.compile(model, fullgraph=True, backend=backend) if compiles else model
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train(model, optimizer, [0], run)
        with torch.compiler.set_stance("fail_on_recompile"):
            models.append(train(model, optimizer, range(1, 4), run))
    assert_bitwise(models[1].state_dict(), models[0].state_dict())
    assert_bitwise(gradients(models[1]), gradients(models[0]))


def test_layers_share_compiled_code_at_any_length_but_not_their_scales():
    torch.compiler.reset()
    first, second = (Float8Linear(8, 8, recipe="delayed") for _ in range(2))
    run = torch.compile(lambda f, x: f(x), fullgraph=True, dynamic=True, backend="aot_eager")
    run(first, torch.ones(3, 8)).sum().backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        run(second, torch.full((5, 8), 3.0)).sum().backward()
    assert [layer.scaling_metas["input"].scale for layer in (first, second)] == [256, 128]


@pytest.mark.parametrize("recipe", ["current", "mxfp8", "nvfp4-no-stochastic-rounding"])
def test_the_operator_passes_opcheck(recipe, device):
    layer, x = Float8Linear(8, 6, recipe=recipe, device=device), torch.randn(5, 8, device=device)
    tensors = layer._handle, x.requires_grad_(), layer.weight, layer.bias
    torch.library.opcheck(ops.linear, (*tensors, True, recipe, x.dtype, False, True, False, ""))


@in_fp4_too
def test_the_gradient_scaler_skips_an_overflowing_step(recipe, device):
    model = convert(mlp().to(device), recipe)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device.type)
    moved = []
    for factor in 1, 1e6, 1:
        before = model[0].weight.clone()
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            scaler.scale(loss_of(model, 0) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(model[0].weight, before))
    assert moved == [True, False, True]
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


def test_jagged_inputs_are_their_rows():
    layer, rows = Float8Linear(8, 4), torch.randn(5, 8)
    jagged = torch.nested.nested_tensor(list(rows.split([2, 3])), layout=torch.jagged)
    out = layer(jagged)
    assert_bitwise(out.values(), layer(rows))
    assert out.shape[1] == jagged.shape[1]


def test_bad_input_and_a_second_derivative_are_errors():
    layer = Float8Linear(8, 4)
    with pytest.raises(
        RuntimeError, match=r"takes 8 features on cpu, but the input has shape \(2,"
    ):
        layer(torch.ones(2, 4))
    with pytest.raises(RuntimeError, match=r"not torch\.float16 and torch\.float32"):
        layer(torch.ones(2, 8).half())
    x = torch.ones(2, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)


def test_fp16_autocast_does_not_overflow_an_fp32_weights_gradient(device):
    layer = Float8Linear(16, 16, device=device)
    with torch.autocast(torch.device(device).type, torch.float16):
        out = layer(torch.full((16, 16), 128.0, device=device))
    out.backward(torch.full_like(out, 128))
    assert layer.weight.grad.unique().tolist() == [16 * 128 * 128]
