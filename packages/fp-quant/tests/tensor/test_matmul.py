"""A weight's activations, through every route to a matmul and every way of copying the weight."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fewbits.fp_quant import load, quantize, quantize_model, save, set_activations
from fewbits.fp_quant._tensor.quantized import assemble
from fewbits.kernels import round_activations


def calibrated(*shape, scale, seed=0):
    torch.manual_seed(seed)
    parts = *quantize(torch.randn(shape), "nvfp4")._parts(), torch.tensor(scale)
    return assemble("nvfp4", shape, torch.float32, False, parts, "fp8")


def expected(x, weight):
    rounded = round_activations(x, weight.activations, input_scale=weight.input_scale)
    return rounded @ weight.dequantize().T


def layer_of(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def assert_close(actual, wanted):
    """Rounding to fp8 moves these results a thousand times as far."""
    torch.testing.assert_close(actual.float(), wanted, rtol=1e-5, atol=1e-5)


ROUTES = {
    "linear": F.linear,
    "bound": lambda x, w: [F.linear(x, w) for _ in range(2)][-1],
    "matmul": lambda x, w: x @ w.T,
    "strided": lambda x, w: (x.transpose(0, 1) @ w.T).transpose(0, 1),
    "scaled": lambda x, w: torch.addmm(x[0, 0, 0], x.flatten(0, 1), w.T, beta=0).view(2, 3, -1),
    "fp64": lambda x, w: F.linear(x.double(), w.double()),
    "trainable": lambda x, w: F.linear(x, w.detach().requires_grad_()),
    "rows": lambda x, w: torch.cat([F.linear(x, part) for part in w.split(5)], -1),
    "compiled": torch.compile(lambda x, w: F.linear(x, w), fullgraph=True, backend="aot_eager"),
    "compiled matmul": torch.compile(lambda x, w: x @ w.T, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_every_matmul_rounds_its_input_and_not_its_gradient(route):
    static = calibrated(8, 32, scale=0.004)
    for weight in static, quantize(static.dequantize(), "mxfp6", activations="int8"):
        x, grad = torch.randn(2, 3, 32), torch.randn(2, 3, 8)
        assert_close(route(x, weight).detach(), expected(x, weight))
        route(x.requires_grad_(), weight).backward(grad)
        assert_close(x.grad, grad @ weight.dequantize())


def test_each_expert_rounds_with_its_own_input_scale():
    stack, x = calibrated(3, 8, 32, scale=[0.001, 0.004, 0.1]), torch.randn(3, 2, 32)
    wanted = torch.stack([expected(x[index], stack[index]) for index in range(3)])
    assert stack[1].input_scale.item() == pytest.approx(0.004)
    assert_close(x @ stack.mT, wanted)
    assert_close(torch.bmm(x[1:], stack[1:].mT), wanted[1:])
    assert_close(torch.bmm(x.double(), stack.double().mT), wanted)


def test_attention_rounds_its_inputs_in_either_layout():
    attention, x = nn.MultiheadAttention(32, 2, batch_first=True), torch.randn(2, 3, 32)
    quantize_model(attention, "nvfp4", activations="mxfp4", progress=False)
    rounded = round_activations(x, "mxfp4")
    assert torch.equal(attention(x, x, x)[0], attention(rounded, rounded, rounded)[0])


def pickled(value):
    torch.save(value, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


def loaded(layer, path):
    save(layer, path / "file")
    return load(nn.Linear(32, 8, bias=False), path / "file")


def given_state(layer, _):
    other = layer_of(calibrated(8, 32, scale=1.0, seed=1))
    for _ in range(2):  # binds its matmul
        other(torch.ones(32))
    other.load_state_dict(pickled(layer.state_dict()))
    return other


COPIES = {
    "cast": lambda layer, _: layer.bfloat16().float(),
    "deepcopy": lambda layer, _: copy.deepcopy(layer),
    "pickle": lambda layer, _: layer_of(pickled(layer.weight)),
    "state dict": given_state,
    "file": loaded,
    "export": lambda layer, _: torch.export.export(layer, (torch.ones(3, 32),)).module(),
}


@pytest.mark.parametrize("route", COPIES.values(), ids=COPIES)
def test_a_copy_keeps_the_activations_and_the_input_scale(route, tmp_path):
    weight, x = calibrated(8, 32, scale=0.004), torch.randn(3, 32)
    assert_close(route(layer_of(weight.clone()), tmp_path)(x), expected(x, weight))


@pytest.mark.parametrize("activations", [None, "fp8"])
def test_loading_never_drops_or_changes_activations_silently(activations):
    values = torch.randn(8, 32)
    layer = layer_of(quantize(values, "nvfp4", activations=activations))
    state = {"weight": quantize(values, "nvfp4", activations="int8")}
    with pytest.raises(RuntimeError, match="in their activations"):
        layer.load_state_dict(state)
    layer.load_state_dict(state, assign=True)
    assert layer.weight.activations == "int8"


def test_set_activations_reaches_bound_and_compiled_layers():
    layer, x = layer_of(calibrated(8, 32, scale=0.004)), torch.randn(3, 32)
    weight, compiled = layer.weight, torch.compile(layer, backend="aot_eager")
    for activations, has_scale in ("fp8", True), ("int8", False), ("fp8", False), (None, False):
        assert set_activations(layer, activations) is layer
        assert (weight.activations, weight.input_scale is not None) == (activations, has_scale)
        for run in layer, layer, compiled:
            assert_close(run(x), expected(x, weight) if activations else x @ weight.dequantize().T)


def test_a_lookup_is_not_rounded():
    table, ids = quantize(torch.randn(9, 32), "nvfp4", activations="int8"), torch.tensor([8, 0])
    assert torch.equal(F.embedding(ids, table), table.dequantize()[ids])


def test_what_cannot_take_activations_is_refused():
    layer = nn.Linear(32, 8)
    with pytest.raises(ValueError, match="quantize_model: activations must be None or one of"):
        quantize_model(layer, "nvfp4", activations="int4")
    with pytest.raises(ValueError, match="has no quantized weight"):
        set_activations(layer, "int8")
    quantize_model(layer, "nvfp4", progress=False)
    with pytest.raises(ValueError, match="'weight' is on the meta device"):
        set_activations(layer.to("meta"), "int8")
    for scale in 0.0, torch.nan, [1.0]:
        with pytest.raises(ValueError, match=r"input.scale must be"):
            calibrated(8, 32, scale=scale)
