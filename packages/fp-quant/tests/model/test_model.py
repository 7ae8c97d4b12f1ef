import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from models import SCHEMES, TOKENS, TinyLM, packed_bytes, quantized_names, snapshot
from torch import nn

from fewbits.fp_quant import (
    QuantizedTensor,
    dequantize_model,
    quantize,
    quantize_model,
    quantize_transform,
)

LINEARS = ["layers.0.weight", "layers.2.weight", "out.weight"]


@pytest.fixture
def model():
    model = TinyLM()
    quantize_model(model, "nvfp4")
    return model


def plain_twin(model):
    return dequantize_model(copy.deepcopy(model))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_linear_layers_are_quantized_and_ties_kept(scheme):
    model = TinyLM()
    quantize_model(model, scheme)
    assert quantized_names(model) == LINEARS
    assert model.layers[3].weight is model.layers[0].weight
    assert model.lm_head.weight is model.embed.weight
    torch.testing.assert_close(model(TOKENS), plain_twin(model)(TOKENS))


def test_the_report_gives_each_layers_size_and_error_and_what_was_left():
    model = TinyLM()
    original = model.out.weight.detach()
    report = quantize_model(model, "mxfp4")
    layer = report.layers[-1]
    assert [layer.name for layer in report.layers] == LINEARS
    assert (layer.shape, layer.original_nbytes, layer.packed_nbytes) == ((32, 41), 5248, 32 * 23)
    assert layer.error == pytest.approx(
        float((model.out.weight - original).norm() / original.norm())
    )
    assert report.skipped == {
        "embed.weight": "embedding",
        "lm_head.weight": "tied to embed.weight: embedding",
    }
    assert f"5.2 kB   736 B  {layer.error:.2%}" in str(report)
    assert "left alone: embed.weight: embedding" in str(report)


@pytest.mark.parametrize("magnitude", [1e-30, 1e30])
def test_the_reported_error_does_not_depend_on_the_weights_magnitude(magnitude):
    layer = nn.Linear(64, 64)
    scaled = copy.deepcopy(layer)
    scaled.weight.data *= magnitude
    errors = [quantize_model(m, "nvfp4").layers[0].error for m in (layer, scaled)]
    assert errors[1] == pytest.approx(errors[0], rel=1e-3)


def test_progress_is_shown_unless_turned_off(capsys):
    quantize_model(TinyLM(), "fp8", progress=False)
    assert capsys.readouterr().err == ""
    quantize_model(TinyLM(), "fp8")
    assert "3/3" in capsys.readouterr().err


def test_the_default_scales_are_searched():
    layer = nn.Linear(64, 8)
    expected = quantize(layer.weight, "nvfp4", scales="search")
    quantize_model(layer, "nvfp4")
    assert packed_bytes(layer.weight) == packed_bytes(expected)


def test_an_untied_head_is_left_alone():
    model = nn.ModuleDict({"body": nn.Linear(8, 8), "lm_head": nn.Linear(8, 8)})
    assert quantize_model(model, "fp8").skipped == {"lm_head.weight": "output head"}


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        (["out"], LINEARS[:2]),
        ("layers", LINEARS[2:]),
        (["layers.2.weight"], LINEARS[::2]),
        (["*.[02]"], LINEARS[2:]),
        (iter(["layers.3"]), LINEARS[1:]),  # tied to layers.0
    ],
)
def test_skip_takes_names_and_globs(skip, left):
    model = TinyLM()
    quantize_model(model, "fp8", skip=skip)
    assert quantized_names(model) == left


def test_a_skip_pattern_that_matches_nothing_is_an_error():
    model = TinyLM()
    with pytest.raises(ValueError, match=r"'layer' matches no parameter. Near matches: layers"):
        quantize_model(model, "fp8", skip=["out", "layer"])
    assert quantized_names(model) == []


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_weight_is_named_and_the_model_is_untouched(bad):
    model = TinyLM()
    model.out.weight.data[3, 4] = bad
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"'out.weight' holds 1 .* skip=\['out.weight'\]"):
        quantize_model(model, "nvfp4")
    assert snapshot(model) == before


def test_weights_without_usable_values_are_named():
    for layer, kind, message in [
        (nn.Linear(4, 4, device="meta"), ValueError, "meta device"),
        (nn.LazyLinear(4), ValueError, "lazy"),
        (nn.Linear(4, 4).double(), TypeError, "float64"),
    ]:
        with pytest.raises(kind, match=f"'0.weight' is .*{message}"):
            quantize_model(nn.Sequential(layer), "fp8")


def test_quantizing_again_changes_nothing_and_says_why(model):
    before = snapshot(model)
    assert quantize_model(model, "fp8").skipped["out.weight"] == "already quantized to nvfp4"
    assert snapshot(model) == before


def test_other_layers_are_reported():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3))
    report = quantize_model(nn.Sequential(nn.Conv1d(4, 4, 3), nn.GRU(4, 4), normed), "fp8")
    assert not report.layers
    assert report.skipped["0.weight"] == "not a linear weight (Conv1d)"
    assert {"1.weight_ih_l0", "2.parametrizations.weight.original1"} < report.skipped.keys()


def test_the_bias_gradient_counts_rows_and_the_input_gradient_is_the_dequantized_layers():
    layer, x = nn.Linear(10, 1), torch.randn(3, 10, requires_grad=True)
    quantize_model(layer, "nvfp4")
    layer(x).sum().backward()
    assert layer.bias.grad.tolist() == [3]
    assert torch.equal(x.grad, layer.weight.dequantize().expand(3, 10))


@pytest.mark.parametrize("kdim", [None, 24])
@pytest.mark.parametrize("training", [True, False])
def test_multihead_attention(grad_mode, kdim, training):
    attention = nn.MultiheadAttention(32, 4, kdim=kdim, vdim=kdim, batch_first=True).train(training)
    assert not quantize_model(attention, "mxfp6").skipped
    query, memory = torch.randn(2, 5, 32), torch.randn(2, 7, kdim or 32)
    for other in [memory] if kdim else [memory, query]:
        expected = plain_twin(attention)(query, other, other)
        torch.testing.assert_close(attention(query, other, other), expected)


def test_the_encoder_layers_fast_path(grad_mode):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    quantize_model(layer, "nvfp4")
    x = torch.randn(2, 5, 32)
    torch.testing.assert_close(layer(x), plain_twin(layer)(x))


def test_stacked_experts_are_quantized_and_tables_are_not():
    model = nn.Module()
    model.experts, model.pos_embed = (nn.Parameter(torch.randn(4, 8, 32)) for _ in range(2))
    model.token = nn.Parameter(torch.randn(1, 1, 32))
    assert quantize_model(model, "nvfp4").skipped.keys() == {"pos_embed", "token"}
    x = torch.randn(4, 32, 3)
    assert torch.equal(torch.bmm(model.experts, x), torch.bmm(model.experts.dequantize(), x))


def test_state_dict_deepcopy_and_pickle_give_bit_equal_outputs(model):
    other, assigned = TinyLM(), TinyLM()
    quantize_model(other, "nvfp4")
    quantize_model(assigned, "nvfp4")
    other.load_state_dict(model.state_dict(), strict=True)
    assigned.load_state_dict(model.state_dict(), assign=True)
    for twin in other, assigned, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert quantized_names(twin)[:2] == LINEARS[:2]
        assert torch.equal(twin(TOKENS), model(TOKENS))


def test_plain_weights_do_not_load_over_quantized_ones(model):
    with pytest.raises(RuntimeError, match="read-only"):
        model.load_state_dict(TinyLM().state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.float32])
def test_casting_the_model_keeps_codes_scales_and_ties(model, dtype):
    before = packed_bytes(model.out.weight)
    model(TOKENS)
    model.to(dtype).cpu()
    assert isinstance(model.out.weight, QuantizedTensor)
    assert (model.out.weight.dtype, packed_bytes(model.out.weight)) == (dtype, before)
    assert model.layers[3].weight is model.layers[0].weight
    assert model(TOKENS).dtype == dtype


def test_casting_works_while_a_graph_is_alive(model):
    output = model(TOKENS)
    assert model.half().out.weight.dtype == torch.float16
    assert output.requires_grad


def test_dequantize_model_restores_plain_weights_with_ties_and_frozen_flags():
    model = TinyLM()
    model.out.requires_grad_(False)
    quantize_model(model, "nvfp4")
    values = model.out.weight.dequantize()
    assert dequantize_model(model) is model
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert torch.equal(model.out.weight, values)
    assert model.layers[3].weight is model.layers[0].weight
    assert [n for n, p in model.named_parameters() if not p.requires_grad] == ["out.weight"]


def test_training_moves_everything_but_the_quantized_weights(model):
    before, optimizer = snapshot(model), torch.optim.AdamW(model.parameters())
    model(TOKENS).square().sum().backward()
    optimizer.step()
    unchanged = {name for name, state in snapshot(model).items() if state == before[name]}
    assert unchanged == {*LINEARS, "layers.3.weight", "steps"}


@pytest.mark.parametrize("training", [False, True])
def test_a_quantized_model_compiles_into_one_graph(model, training):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True)
    for tokens in TOKENS, TOKENS[:, :2]:
        with torch.set_grad_enabled(training):
            results = compiled(tokens), model(tokens)
        torch.testing.assert_close(*results)
        if training:
            gradients = [torch.autograd.grad(out.sum(), model.layers[0].bias) for out in results]
            torch.testing.assert_close(*gradients)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch cannot swap a traced parameter")
def test_a_model_can_be_cast_after_it_was_compiled(model):
    torch.compile(model, backend="aot_eager")(TOKENS)
    assert model.half().out.weight.dtype == torch.float16


def test_loading_between_forward_and_backward_is_noticed(model):
    loss = model(TOKENS).sum()
    model.out.load_state_dict(copy.deepcopy(model.out.state_dict()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tie_through_data_is_seen():
    model = nn.ModuleDict({"embed": nn.Embedding(8, 8), "out": nn.Linear(8, 8)})
    model["out"].weight.data = model["embed"].weight.data
    assert quantize_model(model, "fp8").skipped["out.weight"] == "tied to embed.weight (embedding)"


def test_share_memory_shares_the_packed_parts(model):
    expected = model(TOKENS)
    assert model.share_memory().out.weight.packed.codes.is_shared()
    assert torch.equal(model(TOKENS), expected)


def test_collectives_cannot_write_but_ddp_trains_the_rest(model, tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for collective in dist.all_reduce, lambda tensor: dist.broadcast(tensor, 0):
            with pytest.raises(RuntimeError, match="read-only"):
                collective(model.out.weight)
        (expected,) = torch.autograd.grad(model(TOKENS).sum(), model.layers[0].bias)
        nn.parallel.DistributedDataParallel(model, init_sync=False)(TOKENS).sum().backward()
        assert torch.equal(model.layers[0].bias.grad, expected)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(("name", "shape"), [("other", (4, 16)), ("0.weight", (4, 32))])
def test_a_transform_refuses_the_tensors_of_another_model(name, shape):
    transform = quantize_transform(nn.Sequential(nn.Linear(16, 4)), "nvfp4")
    with pytest.raises(ValueError, match="is not a parameter of the model"):
        transform(name, torch.ones(shape))
