"""Calibration and quantized vocabularies on tiny transformers models."""

import contextlib
import copy
import functools

import pytest
import tiny_models
import torch
import transformers as hf

from fewbits.fp_quant import QuantizedTensor, dequantize_model, load, quantize_model, save
from fewbits.fp_quant._calibration import gptq, passes, streams, tracing

SMALL = {"vocab_size": 99, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SMALL),
    "gpt2": lambda: hf.GPT2Config(vocab_size=99, n_embd=48, n_layer=3, n_head=4),
    "pythia": lambda: hf.GPTNeoXConfig(**SMALL, rotary_pct=0.5),
    "t5": lambda: hf.T5Config(vocab_size=99, d_model=48, d_kv=12, d_ff=80, num_layers=3),
    "mixtral": lambda: hf.MixtralConfig(**SMALL, num_local_experts=4),
    "gpt-oss": lambda: hf.GptOssConfig(
        **SMALL, head_dim=12, num_local_experts=4, num_experts_per_tok=2
    ),
}


def build(name, **options):
    torch.manual_seed(0)
    kind = hf.AutoModelForSeq2SeqLM if name == "t5" else hf.AutoModelForCausalLM
    return kind.from_config(CONFIGS[name](), **options).eval()


def batches(name, seed, count=2):
    """Few distinct tokens, so that inputs are correlated as those of a trained model are."""
    generator = torch.Generator().manual_seed(seed)
    tokens = [torch.randint(8, (8, 24 + i), generator=generator) for i in range(count)]
    extra = "decoder_input_ids" if name == "t5" else "labels"
    return [hf.BatchEncoding({"input_ids": ids, extra: ids.flip(1)}) for ids in tokens]


def quantized(model, scheme="nvfp4", **options):
    model = copy.deepcopy(model)
    return model, quantize_model(model, scheme, progress=False, **options)


def assert_same_weights(model, other):
    for (name, mine), theirs in zip(model.named_parameters(), other.parameters(), strict=True):
        assert torch.equal(mine, theirs), name


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_calibration_brings_the_logits_closer_on_other_inputs(name, device):
    dense = build(name).to(device)
    calibrated, report = quantized(dense, calibration=batches(name, 0))
    assert not report.uncalibrated
    held_out = batches(name, 1)[0].to(device)
    expected = dense(**held_out).logits
    # The median, because a token that changes its expert has an error of another kind.
    errors = [
        (model(**held_out).logits - expected).norm(dim=-1).median()
        for model in (calibrated, quantized(dense)[0])
    ]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "mixtral"])
def test_block_by_block_without_errors_to_correct_is_bitwise_the_whole_model(name, monkeypatch):
    dense, inputs = build(name), batches(name, 0)
    monkeypatch.setattr(gptq, "_substitute", lambda *_: contextlib.nullcontext)
    monkeypatch.setattr(streams, "_ORDINARY", torch.inf)  # every token counts the same
    by_block, _ = quantized(dense, calibration=inputs)
    monkeypatch.setattr(passes, "blocks_of", lambda model: {})
    assert_same_weights(by_block, quantized(dense, calibration=inputs)[0])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", "q_proj k_proj v_proj, o_proj +, gate_proj up_proj, down_proj +"),
        ("gpt2", "c_attn, c_proj +, c_fc, c_proj +"),
        ("pythia", "query_key_value, dense, dense_h_to_4h, dense_4h_to_h +"),
        ("t5", "q k v, o +, q, k v, o +, wi, wo +"),
        ("mixtral", "q_proj k_proj v_proj, o_proj +"),
    ],
)
def test_the_last_blocks_stages_and_residuals_are_found_from_its_calls(name, expected, monkeypatch):
    found, stages = [], tracing.Tracer.stages
    monkeypatch.setattr(tracing.Tracer, "stages", lambda t: found.append(stages(t)) or found[-1])
    quantized(build(name), calibration=batches(name, 0, 1))
    words = [[n.split(".")[-2] for n in s.names] + ["+"] * bool(s.adds) for s in found[-1]]
    assert ", ".join(map(" ".join, words)) == expected


@pytest.mark.parametrize("name", ["mixtral", "gpt-oss"])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_only_the_experts_that_saw_a_token_are_calibrated(name, implementation):
    dense, routed = build(name, experts_implementation=implementation), set()
    token = torch.tensor([[5]])
    experts = dense.model.layers[1].mlp.experts
    with experts.register_forward_pre_hook(lambda _, args: routed.update(args[1][0].tolist())):
        dense(token)
    calibrated, report = quantized(dense, calibration=[token])
    plain = quantized(dense)[0]
    for weight in "gate_up_proj", "down_proj":
        path = f"model.layers.1.mlp.experts.{weight}"
        mine, rounded = (model.get_parameter(path).dequantize() for model in (calibrated, plain))
        assert {i for i in range(4) if not torch.equal(mine[i], rounded[i])} == routed
        idle = [f"expert {i} saw no token" for i in range(4) if i not in routed]
        assert report.uncalibrated.get(path, "") == "; ".join(idle)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_a_whole_calibrated_model_runs_packed_and_survives_a_file(name, tmp_path, monkeypatch):
    dense = build(name)
    embedding = {"llama": "embed_tokens", "gpt2": "wte", "t5": "shared"}[name]
    schemes = {embedding: "mxfp8", "lm_head": "mxfp8", "*": "nvfp4"}
    model, _ = quantized(dense, schemes, calibration=batches(name, 0, 1))
    table, head = model.get_input_embeddings().weight, model.lm_head.weight
    assert str(table.scheme) == str(head.scheme) == "mxfp8"
    assert (table is head) == (dense.get_input_embeddings().weight is dense.lm_head.weight)
    inputs = batches(name, 1)[0]
    logits = model(**inputs).logits
    twin = dequantize_model(copy.deepcopy(model))
    torch.testing.assert_close(logits, twin(**inputs).logits, atol=1e-3, rtol=1e-4)
    save(model, tmp_path / "model")
    loaded, dequantize = load(build(name), tmp_path / "model"), QuantizedTensor.dequantize

    def only_lookups(tensor):
        assert tensor.shape[:-1] == inputs["input_ids"].shape
        return dequantize(tensor)

    monkeypatch.setattr(QuantizedTensor, "dequantize", only_lookups)
    assert torch.equal(loaded(**inputs).logits, logits)


def test_inputs_that_the_model_refuses_are_named_and_change_nothing():
    model = build("t5")
    before = copy.deepcopy(model)
    inputs = [*batches("t5", 0, 1), {"input_ids": torch.tensor([[1, 2]])}]
    with pytest.raises(ValueError, match=r"calibration input 1 \(keys \['input_ids'\]\)"):
        quantize_model(model, "nvfp4", calibration=inputs, progress=False)
    assert_same_weights(model, before)


def test_a_function_that_generates_calibrates_a_speech_model():
    model, sound = tiny_models.build("whisper"), torch.randn(4, 8, 12)
    rounded = copy.deepcopy(model)
    quantize_model(rounded, "nvfp4", progress=False)
    transcribe = functools.partial(model.generate, sound, min_new_tokens=4, max_new_tokens=4)
    report = quantize_model(model, "nvfp4", calibration=transcribe, progress=False)
    assert not report.uncalibrated
    ours, theirs = (tiny_models.quantized(each).values() for each in (model, rounded))
    assert not any(map(torch.equal, ours, theirs))
