"""dtype-guard on transformers' models, alone and together with fp-quant and meta-init."""

import contextlib
import copy

import pytest
import torch
import transformers as hf
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from fewbits.dtype_guard import (
    DTypeInvariantTensor,
    ParallelParameter,
    audit,
    guard,
    init_on_device_and_dtype,
)
from fewbits.fp_quant import QuantizedTensor, dequantize_model, load, quantize_model, save
from fewbits.fp_quant.hf import fast_decoding
from fewbits.meta_init import init_meta_context, materialize_module

BF16 = torch.bfloat16
TOKENS = torch.tensor([[5, 17, 3, 42, 8]])
FAR_POSITIONS = torch.tensor([[0, 2000, 4000, 6000, 8191]])


def small_llama(**options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=2, **options)).eval()


@torch.no_grad()
def logits(model):
    # Without a mask, transformers reads each jump in position as the start of a new sequence.
    mask = torch.ones_like(TOKENS)
    return model(TOKENS, attention_mask=mask, position_ids=FAR_POSITIONS, use_cache=False).logits


def test_guarded_smollm_cast_to_bf16_is_bitwise_the_model_loaded_in_bf16():
    def pretrained(dtype):
        return hf.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=dtype)

    model = pretrained(torch.float32)
    rotary = model.model.rotary_emb
    assert {(finding.name, finding.problem) for finding in audit(model)} == {
        ("model.rotary_emb.inv_freq", "rotary"),
        ("model.rotary_emb.original_inv_freq", "rotary"),
    }
    unguarded = copy.deepcopy(rotary).to(BF16)

    guard(model, "inv_freq").to(BF16)
    assert rotary.inv_freq[1] == torch.tensor(0.69783056)
    assert unguarded.inv_freq[1].item() == 0.69921875
    assert round((unguarded.inv_freq[1] - rotary.inv_freq[1]).item() * 8191, 1) == 11.4
    assert {parameter.dtype for parameter in model.parameters()} == {BF16}
    assert model.lm_head.weight is model.model.embed_tokens.weight

    # from_pretrained casts only the weights, so it is an oracle for the guarded cast.
    expected = logits(pretrained(BF16))
    assert torch.equal(logits(model), expected)
    model.model.rotary_emb = unguarded
    assert not torch.equal(logits(model), expected)
    assert ("model.rotary_emb.inv_freq", "changed") in [(f.name, f.problem) for f in audit(model)]


@pytest.mark.parametrize("norms", ["*norm", LlamaRMSNorm])
def test_a_llama_with_guarded_norms_needs_cast_outputs_and_audit_says_so(norms):
    exact = small_llama()
    for name, parameter in exact.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    model = guard(copy.deepcopy(exact), norms, "*inv_freq").to(BF16)
    findings = audit(model)
    assert [finding.problem for finding in findings] == ["mixed"] * 3
    assert "cast_outputs=True" in str(findings)
    with pytest.raises(RuntimeError, match="dtype"):
        logits(model)

    guard(model, norms, cast_outputs=True)
    assert audit(model) == []
    assert torch.equal(model.model.norm.weight, exact.model.norm.weight)
    assert logits(model).dtype == BF16
    torch.testing.assert_close(logits(model).float(), logits(exact), rtol=0, atol=2**-7)
    prompt = {"inputs": TOKENS, "max_new_tokens": 3, "do_sample": False}
    quantize_model(model, "nvfp4", progress=False)
    expected = model.generate(**prompt)
    with fast_decoding(model):
        assert torch.equal(model.generate(**prompt), expected)


def test_dynamic_rope_may_replace_its_guarded_buffer():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10_000.0}
    exact, model = (small_llama(rope_parameters=dict(rope)) for _ in range(2))
    guard(model, "*inv_freq").to(BF16)
    before = model.model.rotary_emb.inv_freq.clone()
    for each in exact, model:
        logits(each)
    after = model.half().model.rotary_emb.inv_freq
    assert not torch.equal(after, before)
    assert torch.equal(after, exact.model.rotary_emb.inv_freq)


def test_a_guarded_llama_compiles_as_one_graph_bitwise():
    model = guard(small_llama(), "*inv_freq", "*norm", cast_outputs=True).to(BF16)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(logits(compiled), logits(model))


def test_a_llama_built_in_the_context_keeps_its_tie_and_is_audited():
    with init_on_device_and_dtype(dtype=BF16):
        model = small_llama(tie_word_embeddings=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert logits(model).dtype == BF16
    assert {finding.problem for finding in audit(model)} == {"rounded"}


@pytest.mark.parametrize("guard_first", [True, False])
def test_guarding_and_quantizing_compose_in_either_order(guard_first, tmp_path):
    def protect(model):
        return guard(model, "*inv_freq")

    model = protect(small_llama()) if guard_first else small_llama()
    frequencies = model.model.rotary_emb.inv_freq.clone()
    quantize_model(model, "nvfp4", progress=False)
    (model if guard_first else protect(model)).to(BF16)
    weight = model.model.layers[0].mlp.up_proj.weight
    assert (type(weight), weight.dtype) == (QuantizedTensor, BF16)
    assert audit(model) == []

    save(model, tmp_path / "model")
    with torch.device("meta"):
        empty = protect(small_llama()).to(BF16)
    restored = load(empty, tmp_path / "model")
    assert torch.equal(logits(restored), logits(model))
    assert torch.equal(dequantize_model(restored).half().model.rotary_emb.inv_freq, frequencies)


def test_a_guarded_weight_keeps_its_logical_dtype_when_it_is_quantized():
    layer = guard(torch.nn.Linear(32, 4), "weight")
    with pytest.warns(UserWarning, match="is guarded"):
        quantize_model(layer, "mxfp8", progress=False)
    values = layer.weight.dequantize()
    clone = copy.deepcopy(layer).half()
    assert (type(clone.weight), clone.bias.dtype) == (QuantizedTensor, torch.float16)
    assert clone.weight.dtype == torch.float32
    assert torch.equal(clone.weight.dequantize(), values)


class FilledAfterRegistering(torch.nn.Module):
    def __init__(self):
        super().__init__()
        weight, table = torch.empty(4), torch.zeros(4)
        self.weight, self.table = ParallelParameter(weight), torch.nn.Buffer(table)
        self.weight.mark_as_sharded([0, 1], (), [8])
        weight.normal_()
        table[1] = 3
        self.gain = DTypeInvariantTensor(torch.nn.Parameter(torch.rand(4)))
        self.llama = small_llama(tie_word_embeddings=True)


def test_the_context_builds_the_same_model_bitwise_when_it_is_deferred():
    models = []
    for deferral in contextlib.nullcontext, init_meta_context:
        torch.manual_seed(0)
        with deferral(), init_on_device_and_dtype(dtype=BF16):
            models.append(FilledAfterRegistering())
    eager, deferred = models[0], materialize_module(models[1])
    torch.testing.assert_close(deferred.state_dict(), eager.state_dict(), rtol=0, atol=0)
    assert deferred.table.tolist() == [0, 3, 0, 0]
    assert deferred.weight.is_sharded
    assert deferred.llama.lm_head.weight is deferred.llama.model.embed_tokens.weight
    assert deferred.half().gain.dtype == torch.float32
