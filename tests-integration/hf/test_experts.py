"""The grouped matmul for experts, against transformers' own loop over them."""

import copy
import pickle

import peft
import pytest
import torch
import transformers as hf
from tiny_models import TOKENS, build, logits, quantized

from fewbits.fp_quant import QuantizedTensor, dequantize_model, quantize_model, set_activations
from fewbits.fp_quant._io.folder.manifest import Manifest
from fewbits.fp_quant._tensor.quantize import quantize
from fewbits.fp_quant.hf import _internals

STACK = "model.layers.0.mlp.experts.gate_up_proj"
each_kind = pytest.mark.parametrize("kind", ["mixtral", "gpt-oss"])


def packed(kind, activations=None, **changes):
    """Its experts differ in size, and have biases if the kind has any."""
    model = build(kind, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(std=0.1)
        elif parameter.ndim == 3:
            parameter.data *= torch.logspace(1, -1, len(parameter))[:, None, None]
    quantize_model(model, {"experts": "nvfp4"}, activations=activations, progress=False)
    return model


def routed(model):
    """The experts' output for fixed routes, and its gradients."""
    torch.manual_seed(0)
    x, weights = torch.randn(5, 64).requires_grad_(), torch.rand(5, 2).requires_grad_()
    experts = model.get_submodule(STACK.rpartition(".")[0])
    out = experts(x, torch.tensor([[2, 0], [0, 1], [1, 2], [2, 1], [0, 2]]), weights)
    return out, torch.autograd.grad(out.square().sum(), (x, weights))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@each_kind
@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_outputs_and_gradients_are_those_of_the_loop(kind, activations, monkeypatch):
    model = packed(kind, activations)
    expected = routed(packed(kind, activations, experts_implementation="eager"))
    assert len(set(model.get_parameter(STACK).packed.global_scale.tolist())) > 1
    monkeypatch.setattr(QuantizedTensor, "dequantize", None)
    with torch.profiler.profile() as profile:
        assert_close(routed(pickle.loads(pickle.dumps(model))), expected)
    calls = [event.name for event in profile.events() if event.name.startswith("fewbits::")]
    assert set(calls) == {"fewbits::grouped_linear"}


@each_kind
def test_inputs_are_rounded_also_in_fp64_and_under_an_adapter(kind):
    model = packed(kind, "mxfp4")
    expected = logits(model)
    assert not torch.allclose(expected, logits(packed(kind)), rtol=1e-4, atol=1e-4)
    assert_close(logits(copy.deepcopy(model).double()).float(), expected)
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.gate_up_proj"])
    adapted = peft.get_peft_model(model, config)
    assert_close((out := adapted(TOKENS).logits).detach(), expected)
    out.sum().backward()
    assert all(p.grad.any() for name, p in adapted.named_parameters() if "lora_B" in name)
    assert [w.activations for w in quantized(adapted.merge_and_unload()).values()] == ["mxfp4"]


def test_the_experts_compile_into_one_graph():
    experts = packed("gpt-oss", "int8").model.layers[0].mlp.experts
    inputs = torch.randn(2, 64), torch.tensor([[3, 0], [0, 1]]), torch.rand(2, 2)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*inputs), experts(*inputs))


def test_a_dequantized_model_gets_transformers_default_back():
    default = vars(build("mixtral").config)[_internals.EXPERTS]
    assert vars(dequantize_model(packed("mixtral")).config)[_internals.EXPERTS] == default


def test_a_trainer_resumes_from_experts_that_were_stored_with_one_global_scale():
    model = packed("mixtral")
    old = quantize(torch.randn(model.get_parameter(STACK).shape), "nvfp4")
    assert not old.packed.global_scale.ndim
    model.load_state_dict(Manifest().add(model.state_dict() | {STACK: old}))
    assert torch.equal(model.get_parameter(STACK), old)
    with pytest.raises(RuntimeError, match="differs from the model's"):
        model.load_state_dict(Manifest().add(packed("mixtral").state_dict()))


@pytest.mark.skipif(not hasattr(hf, "ErgoConfig"), reason="older transformers has no such experts")
def test_experts_without_a_gate_and_with_a_norm_match_their_loop():
    from transformers.models.ergo.modeling_ergo import ErgoExperts

    config = hf.ErgoConfig(hidden_size=64, moe_intermediate_size=32, num_experts=3)
    experts, outputs = ErgoExperts(config), []
    for parameter in experts.parameters():
        parameter.data.normal_()
    quantize_model(experts, "nvfp4", progress=False)
    inputs = torch.randn(2, 64), torch.tensor([[2, 0], [0, 1]]), torch.rand(2, 2)
    for implementation in "eager", "fewbits":
        setattr(config, _internals.EXPERTS, implementation)
        outputs.append(experts(*inputs))
    assert_close(*outputs)


@each_kind
@torch.no_grad()
def test_inference_follows_a_change_of_activations_and_can_be_copied(kind):
    model = packed(kind)
    for activations in None, "int8":
        set_activations(model, activations)
        expected = logits(packed(kind, activations, experts_implementation="eager"))
        torch.testing.assert_close(logits(model), expected, rtol=0, atol=1e-6)
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))
