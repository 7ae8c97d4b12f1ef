import warnings

import pytest
import torch
from models import packed_bytes
from torch import nn

from fewbits.fp_quant import quantize_model
from fewbits.fp_quant._weights.fused import fused_groups


def siblings(names, inputs=32):
    layers = {name: nn.Linear(inputs, 32, bias=False) for name in names.split()}
    for factor, layer in enumerate(layers.values(), 1):
        layer.weight.data *= factor
    return nn.ModuleDict(layers)


def block():
    attention, mlp = (
        siblings("q_proj k_proj v_proj o_proj"),
        siblings("gate_proj up_proj down_proj"),
    )
    return nn.ModuleDict({"attention": attention, "mlp": mlp})


@pytest.mark.parametrize(
    ("parent", "names", "groups"),
    [
        ("attention", "wq wk wv wo", ["wq wk wv"]),
        ("attention", "to_q to_k to_v to_out", ["to_q to_k to_v"]),
        ("attention", "q_proj k_proj v_proj b_proj g_b_proj", ["q_proj k_proj v_proj b_proj"]),
        ("encoder_attn", "q_proj k_proj v_proj out_proj", ["k_proj v_proj"]),
        ("mlp", "w1 w2 w3", ["w1 w3"]),
        ("mlp", "fc1 fc2", []),
        ("mixer", "left right", ["left right"]),
        ("chain", "0 1 2", []),
        (
            "linear_attn",
            "in_proj_qkv in_proj_z in_proj_b in_proj_a out_proj",
            ["in_proj_qkv in_proj_z", "in_proj_b in_proj_a"],
        ),
    ],
)
def test_siblings_that_read_one_input_form_a_group(parent, names, groups):
    expected = [[f"{parent}.{name}.weight" for name in group.split()] for group in groups]
    assert fused_groups(nn.ModuleDict({parent: siblings(names)})) == expected


def test_siblings_of_different_widths_are_apart():
    model = siblings("left right")
    model.update(siblings("wide", 64))
    assert fused_groups(model) == [["left.weight", "right.weight"]]


@pytest.mark.parametrize("calibrate", [False, True])
def test_a_group_takes_its_global_scale_from_its_largest_weight(calibrate):
    class Attention(nn.ModuleDict):
        def forward(self, x):
            return self.o_proj(self.q_proj(x) * self.k_proj(x) + self.v_proj(x))

    model = Attention(siblings("q_proj k_proj v_proj o_proj"))
    maxima = {name: layer.weight.abs().max() for name, layer in model.items()}
    inputs = [torch.randn(64, 32)] if calibrate else None
    quantize_model(model, "nvfp4", share_scales=True, calibration=inputs, progress=False)
    for name, layer in model.items():
        amax = maxima["o_proj" if name == "o_proj" else "v_proj"]
        torch.testing.assert_close(layer.weight.packed.global_scale, 2688 / amax)


@pytest.mark.parametrize(("scheme", "changed"), [("nvfp4", 3), ("mxfp4", 0), ("fp8-tensor", 0)])
def test_only_the_smaller_weights_with_a_global_scale_change(scheme, changed):
    results = []
    for options in {}, {"share_scales": True}:
        torch.manual_seed(0)
        quantize_model(model := block(), scheme, progress=False, **options)
        results.append([packed_bytes(weight) for weight in model.parameters()])
    assert sum(alone != shared for alone, shared in zip(*results, strict=True)) == changed


@pytest.mark.parametrize("other", [None, "fp8"])
def test_patterns_that_split_a_group_draw_a_warning_that_names_it(other):
    model = block()
    with pytest.warns(UserWarning, match="'attention.q_proj.weight', 'attention.k_proj.weight', '"):
        quantize_model(model, {"q_proj": other, "*": "nvfp4"}, share_scales=True, progress=False)
    k, v = (model.attention[name].weight.packed.global_scale for name in ("k_proj", "v_proj"))
    assert k == v
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quantize_model(block(), {"q_proj": other, "*": "nvfp4"}, progress=False)
        whole = {"o_proj": other, "mlp": other, "*": "nvfp4"}
        quantize_model(block(), whole, share_scales=True, progress=False)


def test_a_weight_that_is_not_finite_is_named_and_not_its_sibling():
    model = block()
    model.attention.v_proj.weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"'attention.v_proj.weight' holds 1 infinite"):
        quantize_model(model, "nvfp4", share_scales=True, progress=False)
