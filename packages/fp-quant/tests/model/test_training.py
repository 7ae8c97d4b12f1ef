"""fake_quantize_model, against a straight-through estimator in plain torch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from models import SCHEMES, TOKENS, TinyLM, packed_bytes, quantized_names, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint

from fewbits.fp_quant import QuantizedTensor, fake_quantize_model, quantize, quantize_model
from fewbits.fp_quant._weights import fake
from fewbits.kernels import round_activations


def train(model, run, steps=3):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        run().float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def leftovers(model):
    return [
        module
        for module in model.modules()
        if module._forward_hooks or any("fake" in key or key == "weight" for key in vars(module))
    ]


@pytest.mark.parametrize("activations", [None, "int8", "nvfp4"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_the_gradients_are_those_of_the_rounded_operands(activations, wrapped):
    model = nn.Sequential(layer := nn.Linear(40, 24), nn.ReLU(inplace=True))
    x, direction = torch.randn(2, 5, 40, requires_grad=True), torch.randn(2, 5, 24)
    fake_quantize_model(model, "mxfp4", activations=activations)
    out = checkpoint(model, x, use_reentrant=False) if wrapped else model(x)
    found = torch.autograd.grad(out, [x, layer.weight, layer.bias], direction)
    rows = round_activations(x, activations) if activations else x
    weight = quantize(layer.weight, "mxfp4", scales="search").dequantize()
    operands = [each.detach().requires_grad_() for each in (rows, weight, layer.bias)]
    expected = torch.autograd.grad(F.linear(*operands).relu(), operands, direction)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_unpacked_weights_give_the_same_gradients_and_are_packed_afterwards(activations):
    model = nn.Sequential(nn.Linear(32, 24), nn.GELU(), nn.Linear(24, 8))
    fake_quantize_model(model, "nvfp4", activations=activations)
    x, packed = torch.randn(5, 32), []
    model[0].register_forward_pre_hook(
        lambda m, _: packed.append(type(m.weight) is QuantizedTensor)
    )
    with fake.unpacked(model):
        found = torch.autograd.grad(model(x).square().sum(), [*model.parameters()])
    expected = torch.autograd.grad(model(x).square().sum(), [*model.parameters()])
    torch.testing.assert_close(found, expected)
    assert packed == [activations is not None, True]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("calibrated", [False, True])
def test_the_end_is_bitwise_the_model_that_was_trained(scheme, calibrated):
    model, schemes = TinyLM(), {"lm_head": "mxfp8", "*": scheme}
    names, begun = list(model.state_dict()), copy.deepcopy(model)
    options = {"activations": "int8", "progress": False}
    quantize_model(begun, schemes, calibration=[TOKENS] if calibrated else None, **options)
    model = copy.deepcopy(begun) if calibrated else model
    fake_quantize_model(model, schemes, activations="int8")
    assert torch.equal(model(TOKENS), begun(TOKENS))
    assert (list(model.state_dict()), quantized_names(model)) == (names, [])
    train(model, lambda: model(TOKENS))
    trained = model(TOKENS)
    assert trained.square().mean() < begun(TOKENS).square().mean()
    quantize_model(model, schemes, progress=False)
    assert torch.equal(model(TOKENS), trained)
    assert quantized_names(model) == quantized_names(begun)
    assert model.lm_head.weight is model.embed.weight
    codes, *scales = packed_bytes(model.out.weight)
    assert codes != packed_bytes(begun.out.weight)[0]
    assert not calibrated or scales == packed_bytes(begun.out.weight)[1:]
    assert (leftovers(model), len([*model.buffers()])) == ([], 2)


def test_calibrated_bytes_survive_a_cast_and_a_block_of_zeros():
    model = nn.Sequential(nn.Linear(48, 8))
    model[0].weight.data[:2, :16] = 0
    quantize_model(model, "nvfp4", calibration=[torch.randn(99, 48)], progress=False)
    before = packed_bytes(model[0].weight)
    quantize_model(fake_quantize_model(model, "nvfp4").bfloat16(), "nvfp4", progress=False)
    assert packed_bytes(model[0].weight) == before


def test_autocast_trains_fp32_weights_through_bf16_matmuls():
    model, x = fake_quantize_model(nn.Linear(32, 8), "nvfp4"), torch.randn(4, 32)
    with torch.autocast("cpu"):
        (out := model(x)).sum().backward()
        assert (out.dtype, model.weight.grad.dtype) == (torch.bfloat16, torch.float32)
        quantize_model(model, "nvfp4", progress=False)
        assert torch.equal(model(x), out)


def test_a_weight_that_only_a_parent_reads_is_rounded_and_trained():
    model, x = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True), torch.randn(2, 5, 32)
    fake_quantize_model(model, "mxfp4")
    (out := model(x)).square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    quantize_model(model, "mxfp4", progress=False)
    assert torch.equal(model(x), out)


def test_copies_are_their_own_models(grad_mode):
    with torch.inference_mode(False):
        model = fake_quantize_model(TinyLM(), "mxfp4")
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    expected = model(TOKENS)
    for each in copies:
        assert torch.equal(each(TOKENS), expected)
        quantize_model(each, "mxfp4", progress=False)
        assert not leftovers(each)
    assert torch.equal(model(TOKENS), expected)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_run_that_fails_leaves_the_parameters(error):
    def fail(*_):
        raise error

    model = fake_quantize_model(TinyLM(), "nvfp4")
    with model.out.register_forward_pre_hook(fail), pytest.raises(error):
        model(TOKENS)
    assert type(model.state_dict()["out.weight"]) is torch.Tensor
    assert len(quantize_model(model, "nvfp4", progress=False).layers) == 3


def test_what_training_skipped_stays_unquantized():
    model = fake_quantize_model(TinyLM(), "nvfp4", skip="out")
    assert "fake_quantize" in quantize_model(model, "nvfp4", progress=False).skipped["out.weight"]
    assert not isinstance(model.out.weight, QuantizedTensor)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scheme": "mxfp4"}, "in nvfp4, not mxfp4"),
        ({"skip": "out"}, "in nvfp4, not unquantized"),
        ({"activations": "fp8"}, "activations=None"),
        ({"scales": "absmax"}, "scales='search'"),
        ({"calibration": [TOKENS]}, "calibrate before"),
    ],
)
def test_an_end_that_would_give_another_model_is_refused(options, cause):
    model = fake_quantize_model(TinyLM(), "nvfp4")
    before, logits = snapshot(model), model(TOKENS)
    with pytest.raises(ValueError, match=cause):
        quantize_model(model, **{"scheme": "nvfp4", "progress": False} | options)
    assert snapshot(model) == before
    assert torch.equal(model(TOKENS), logits)


def test_a_weight_that_is_offloaded_is_refused_when_its_layer_runs():
    model = fake_quantize_model(nn.Sequential(nn.Linear(32, 8)), "nvfp4").to("meta")
    with pytest.raises(RuntimeError, match=r"'0\.weight' is sharded, offloaded or replaced"):
        model(torch.ones(1, 32))


def test_a_second_start_another_scheme_and_nan_are_refused():
    model = TinyLM()
    quantize_model(model, "nvfp4", progress=False)
    before = snapshot(model)
    with pytest.raises(ValueError, match="is already nvfp4"):
        fake_quantize_model(model, "fp8")
    assert snapshot(model) == before
    fake_quantize_model(model, "nvfp4")
    with pytest.raises(ValueError, match="fake-quantized already"):
        fake_quantize_model(model, "nvfp4")
    model.out.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"'out\.weight' holds 1 NaN"):
        model(TOKENS)
