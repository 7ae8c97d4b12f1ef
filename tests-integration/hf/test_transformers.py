"""Real and randomly initialised transformers models, against their own dequantized twins."""

import copy
import os

import pytest
import torch
import transformers as hf
from huggingface_hub import try_to_load_from_cache

from fewbits.fp_quant import QuantizedTensor, dequantize_model, load, quantize, quantize_model, save

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"vocab_size": 99, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TOKENS = torch.tensor([[5, 17, 3, 42, 8], [9, 9, 61, 2, 30]])
DECODERS = {
    "llama": lambda: hf.LlamaConfig(**SMALL),
    "gpt2": lambda: hf.GPT2Config(vocab_size=99, n_embd=48, n_layer=2, n_head=4),
    "mixtral": lambda: hf.MixtralConfig(**SMALL, num_local_experts=4),
    "gpt-oss": lambda: hf.GptOssConfig(**SMALL, head_dim=12, num_local_experts=4),
}


def build(name, **options):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(DECODERS[name](), **options).eval()


def assert_runs_like_its_twin(model, **inputs):
    twin = dequantize_model(copy.deepcopy(model))
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    with torch.no_grad():
        expected = twin(**inputs).logits
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode():
            torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp6", "fp8-block"])
def test_decoders_run_and_load_onto_the_meta_device(name, scheme, device, tmp_path):
    model = build(name).to(device)
    report = quantize_model(model, scheme)
    assert len(report.layers) >= 8
    assert "lm_head.weight" in report.skipped
    assert_runs_like_its_twin(model, input_ids=TOKENS)
    save(model, tmp_path / "model")
    with torch.device("meta"):
        empty = build(name)
    loaded, tokens = load(empty, tmp_path / "model").to(device), TOKENS.to(device)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("name", ["mixtral", "gpt-oss"])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_experts_are_quantized_and_routers_are_not(name, implementation, device, monkeypatch):
    model = build(name, experts_implementation=implementation).to(device)
    quantize_model(model, "mxfp4")
    quantized = {n for n, p in model.named_parameters() if isinstance(p, QuantizedTensor)}
    in_the_mlp = {n.rpartition("mlp.")[2] for n in quantized if ".mlp." in n}
    assert in_the_mlp == {"experts.gate_up_proj", "experts.down_proj"}
    assert_runs_like_its_twin(model, input_ids=TOKENS)
    monkeypatch.setattr(QuantizedTensor, "dequantize", None)
    model(TOKENS.to(device)).logits.sum().backward()


def test_llama4s_experts_have_blocks_along_their_inputs():
    config = hf.Llama4TextConfig(
        **SMALL, head_dim=12, intermediate_size_mlp=80, num_local_experts=2
    )
    model = hf.Llama4ForCausalLM(config).eval()
    quantize_model(model, "nvfp4")
    experts = model.model.layers[0].feed_forward.experts
    assert (experts.gate_up_proj.packed.cols, experts.down_proj.packed.cols) == (48, 80)
    assert_runs_like_its_twin(model, input_ids=TOKENS)


def test_a_wrapped_models_classifier_is_left_alone():
    config = hf.DistilBertConfig(vocab_size=99, dim=48, n_layers=1, n_heads=4, hidden_dim=80)
    wrapped = torch.nn.ModuleDict({"module": hf.DistilBertForSequenceClassification(config)})
    assert quantize_model(wrapped, "fp8").skipped["module.classifier.weight"] == "output head"


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_decoders_compile_and_give_their_twins_gradients(name, device):
    model = build(name).to(device)
    quantize_model(model, "nvfp4")
    gradients = []
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for each in dequantize_model(copy.deepcopy(model)), model, compiled:
        loss = each(TOKENS.to(device), use_cache=False).logits.square().mean()
        gradients.append(torch.autograd.grad(loss, each.get_input_embeddings().weight))
    torch.testing.assert_close(gradients[1], gradients[0])
    torch.testing.assert_close(gradients[2], gradients[0])


def test_gpt2_has_blocks_along_its_inputs_and_keeps_its_tie():
    model = hf.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    original = model.transformer.h[0].mlp.c_fc.weight
    report = quantize_model(model, "nvfp4")
    expected = quantize(original.T, "nvfp4", scales="search").dequantize().T
    assert torch.equal(model.transformer.h[0].mlp.c_fc.weight, expected)
    assert len(report.layers) == 48
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_runs_like_its_twin(model, input_ids=TOKENS)


def test_t5_translates():
    model = hf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    tokenizer = hf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    assert len(quantize_model(model, "nvfp4").layers) == 96
    prompt = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    answer = tokenizer.decode(
        model.generate(**prompt, max_new_tokens=12)[0], skip_special_tokens=True
    )
    assert answer == "Das Haus ist wunderbar."


def test_smollm2_answers_in_nvfp4(device):
    if os.environ.get("HF_HUB_OFFLINE") and not try_to_load_from_cache(SMOLLM, "config.json"):
        pytest.skip("the model hub is switched off, and SmolLM2 is not in its cache")
    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16).to(device)
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM)
    report = quantize_model(model, "nvfp4")
    assert report.packed_nbytes == report.original_nbytes * 4.5 / 16 + 4 * 210
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt.to(device), max_new_tokens=12)[0])
