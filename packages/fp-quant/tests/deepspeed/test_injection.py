"""Init, init_lora, target_mods and offloading."""

import copy
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from fewbits.fp_quant import (
    Init,
    LoRAConfig,
    LoRAOptimizedLinear,
    OptimizedLinear,
    QuantizationConfig,
    QuantizedLinear,
    QuantizedParameter,
    init_lora,
)

PACKED = QuantizationConfig(group_size=16)
pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="computes on the CPU")


def build(*names, linear=nn.Linear):
    torch.manual_seed(0)
    model = nn.Sequential(OrderedDict((name, linear(16, 16)) for name in names))
    if linear is nn.Linear:
        nn.init.eye_(model[0].weight)  # as a constructor may
    return model


def adapted(model):
    return [name for name, layer in model.named_children() if hasattr(layer, "lora_weight_1")]


@pytest.mark.parametrize(
    ("names", "targets", "expected"),
    [
        (["q_proj", "up_proj", "head"], {}, ["q_proj", "up_proj"]),
        (["q_proj", "up_proj", "head"], {"target_mods": ["up", "head"]}, ["up_proj", "head"]),
        (["first", "second"], {}, ["first", "second"]),
    ],
)
def test_init_adapts_and_packs_the_targets_and_keeps_their_values(names, targets, expected):
    with Init(LoRAConfig(lora_r=2, **targets), PACKED):
        model = build(*names)
    control, x = build(*names).bfloat16(), torch.randn(3, 16, dtype=torch.bfloat16)
    for name in expected:
        weight = getattr(control, name).weight
        weight.data = QuantizedParameter(weight, quantization_config=PACKED).dequantized()
        assert torch.equal(getattr(model, name).full_weight(), weight)
    assert adapted(model) == expected
    torch.testing.assert_close(model(x), control(x), rtol=0.02, atol=0.01)
    model(x).sum().backward()
    trained = [name for name, p in model.named_parameters() if p.grad is not None]
    assert trained == [f"{name}.lora_weight_{i}.weight" for name in expected for i in (1, 2)]


def test_init_lora_works_inside_the_context_and_after_it():
    with Init(LoRAConfig(lora_r=2)):
        init_lora(model := build("q_proj", "head"))
        adapter = model.q_proj.lora_weight_1
    assert model.q_proj.lora_weight_1 is adapter
    assert type(adapter) is nn.Linear
    init_lora(model)
    assert adapted(model) == ["q_proj"]
    assert model.q_proj.lora_weight_1 is not adapter


def test_init_leaves_what_is_not_its_own():
    before = build("q_proj")
    with Init(quant_config=PACKED), ThreadPoolExecutor(1) as pool:
        before[0].weight = nn.Parameter(torch.ones(16, 16))
        elsewhere = pool.submit(build, "q_proj").result()
        model = build("own", "tied", "twin")
        model.twin.weight = model.tied.weight
        model.append(before).append(elsewhere).append(nn.TransformerEncoderLayer(16, 2, 16))
    model.append(nn.Linear(16, 16))
    assert [m for m in model.modules() if isinstance(m, QuantizedLinear)] == [model.own]
    assert model.own.weight.dtype == torch.uint8


def test_a_failed_init_converts_nothing_and_ends():
    refusal = pytest.raises(ValueError, match=r"\['fc'\] matches no linear layer.*q_proj")
    with refusal, Init(LoRAConfig(target_mods=["fc"])):
        model = build("q_proj")
    with Init(LoRAConfig()), pytest.raises(RuntimeError, match="another Init"), Init():
        pass
    with pytest.raises(ValueError, match="has no LoRAOptimizedLinear"):
        init_lora(model)
    assert model.q_proj.weight.dtype == torch.float32
    assert model.q_proj.weight.requires_grad
    with pytest.raises(ValueError, match="needs a lora_config"):
        LoRAOptimizedLinear(16, 16)


def test_a_model_with_nothing_to_convert_is_refused():
    """It would otherwise train whole, as GPT-2 would, whose one nn.Linear is tied."""
    with pytest.raises(ValueError, match=r"no nn\.Linear"), Init(LoRAConfig()):
        model = nn.Sequential(nn.Conv1d(4, 4, 1))
    assert model[0].weight.requires_grad


@pytest.mark.parametrize("lora", [None, LoRAConfig(lora_r=2)])
def test_an_input_that_was_cast_to_the_packed_bytes_dtype_is_refused(lora):
    layer = OptimizedLinear(12, 4, False, lora, PACKED)
    with pytest.raises(TypeError, match=r"is torch\.uint8.*target_mods"):
        layer(torch.randn(3, 12).to(layer.weight.dtype))


def optimized(*names, packing=PACKED, **options):
    config = LoRAConfig(lora_r=2, **options)
    return build(*names, linear=lambda *sizes: OptimizedLinear(*sizes, True, config, packing))


def test_target_mods_of_its_own_disable_other_layers_once_they_have_names():
    base = build("up", "head").bfloat16().state_dict()
    loaded, named, resumed = (optimized("up", "head", target_mods=["up"]) for _ in range(3))
    default = optimized("up", "head")
    init_lora(named)
    for model in loaded, default:
        model.load_state_dict(base, strict=False)
    resumed.load_state_dict(default.state_dict())
    assert adapted(loaded) == adapted(named) == ["up"]
    assert adapted(default) == adapted(resumed) == ["up", "head"]
    x = torch.randn(3, 16, dtype=torch.bfloat16)
    assert torch.equal(
        loaded.head(x), nn.functional.linear(x, base["head.weight"], base["head.bias"])
    )
    named.load_state_dict(loaded.state_dict())
    assert torch.equal(named(x), loaded(x))


@pytest.mark.parametrize("packing", [None, PACKED], ids=["plain", "packed"])
@pytest.mark.parametrize(
    ("options", "count"), [({}, 0), ({"offload": True}, 4), ({"offload_ratio": 0.5}, 2)]
)
def test_offloaded_weights_stay_on_the_cpu_even_for_the_backward_pass(packing, options, count):
    """The meta device stands in for an accelerator."""
    model = optimized(*"abcd", packing=packing, delay_lora_init=True, **options).to("meta")
    init_lora(model)
    offloaded = [layer for layer in model if layer.weight.is_cpu]
    assert len(offloaded) == count
    for layer in offloaded:
        saved, x = [], torch.empty(3, 16, dtype=torch.bfloat16, device="meta", requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):  # noqa: B023
            layer(x).sum().backward()
        assert x.grad.is_meta
        assert [t.is_cpu for t in saved if t.numel() >= 16 * 16] == [True]


@pytest.mark.parametrize("packing", [None, PACKED], ids=["plain", "packed"])
def test_offloading_changes_no_result_and_follows_casts_and_copies(packing):
    model, control = (optimized("a", "b", packing=packing, offload=on) for on in (True, False))
    x = torch.randn(3, 16)
    assert torch.equal(copy.deepcopy(model).float()(x), control.float()(x))
    assert model.to("meta", torch.float32).a.weight.dtype == control.a.weight.dtype


def test_an_offloaded_weight_is_packed_though_it_never_reaches_the_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("meta"))
    layer = OptimizedLinear(16, 16, False, LoRAConfig(offload=True), PACKED, "cpu").to("meta")
    layer(torch.empty(3, 16, dtype=torch.bfloat16, device="meta"))
    assert (layer.weight.dtype, layer.weight.device.type) == (torch.uint8, "cpu")


def test_init_converts_copies_of_the_layers_built_inside_it():
    with Init(LoRAConfig(lora_r=2), PACKED):
        block = build("q_proj", "head")
        model = nn.ModuleList([copy.deepcopy(block) for _ in range(2)])
    assert [adapted(each) for each in model] == [["q_proj"]] * 2
    assert vars(model[0].head).keys() == vars(nn.Linear(1, 1)).keys()
