"""fast_decoding against transformers' own layers."""

import threading

import peft
import pytest
import torch
import transformers as hf

from fewbits.fp_quant import quantize_model
from fewbits.fp_quant.hf import _decoding_step, fast_decoding
from fewbits.kernels import backend

PROMPT = torch.tensor([[5, 17, 3]])
LAYERS, TOKENS = 2, 6
FAMILIES = {
    "Llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 24},
    "Mistral": {"sliding_window": 4, "hidden_act": "gelu"},
    "Qwen2": {"num_key_value_heads": 4},
    "Qwen3": {"head_dim": 32, "rope_parameters": {"rope_type": "yarn", "factor": 2.0}},
}


def build(family="Llama", dtype=torch.bfloat16, scheme="nvfp4", **changes):
    architecture = getattr(hf, f"{family}ForCausalLM")
    settings = {"vocab_size": 99, "hidden_size": 72, "intermediate_size": 100, "eos_token_id": None}
    settings |= {"num_hidden_layers": LAYERS, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings |= {"pad_token_id": 0} | FAMILIES.get(family, {}) | changes
    torch.manual_seed(0)
    model = architecture(architecture.config_class(**settings)).eval()
    for parameter in model.parameters():  # so that no norm or bias is neutral
        parameter.data.add_(torch.randn_like(parameter) / 8)
    model.to(dtype)
    if scheme:
        quantize_model(model, {"lm_head": scheme, "*": scheme}, progress=False)
    return model


def logits(model, prompt=PROMPT, **options):
    options |= {"max_new_tokens": TOKENS, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(prompt, **options).logits)


@pytest.fixture
def steps(monkeypatch):
    """Holds the thread of each token that takes the short way."""
    calls, original = [], _decoding_step.Step.__call__

    def noting(*arguments):
        calls.append(threading.current_thread())
        return original(*arguments)

    monkeypatch.setattr(_decoding_step.Step, "__call__", noting)
    return calls


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("scheme", ["nvfp4", "fp8", None])
def test_logits_are_bitwise_those_of_transformers(family, dtype, scheme, steps):
    model = build(family, dtype, scheme)
    expected, state = logits(model), torch.get_rng_state()
    with fast_decoding(model) as served:
        steps.clear()
        assert torch.equal(logits(model), expected)
    assert (served, len(steps)) == (LAYERS, LAYERS * (TOKENS - 1))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "options",
    [
        {"attention_mask": torch.tensor([[0, 1, 1]])},
        {"prompt": PROMPT[:, :1]},
        {"prompt": PROMPT.repeat(2, 1)},
        {"num_beams": 2},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"output_hidden_states": True},
        {"prompt_lookup_num_tokens": 2, "prompt": PROMPT.repeat(1, 2)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_of_generate_keep_their_bits(options):
    model = build()
    with torch.inference_mode(), fast_decoding(model) as served:
        actual = logits(model, **options)
    assert served == LAYERS
    assert torch.equal(actual, logits(model, **options))


@pytest.mark.parametrize("context", [lambda: backend("reference"), lambda: torch.autocast("cpu")])
def test_a_back_end_or_autocast_is_respected(context):
    model = build(dtype=torch.float32)
    with context():
        expected = logits(model)
        with fast_decoding(model):
            assert torch.equal(logits(model), expected)


def test_gradients_take_the_usual_way():
    model = build(scheme=None)
    with fast_decoding(model):
        model(PROMPT[:, :1]).logits.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None),
        lambda model: model.model.layers[0].train(),
        lambda model: peft.inject_adapter_in_model(
            peft.LoraConfig(target_modules=["q_proj"], layers_to_transform=0), model
        ).eval(),
    ],
    ids=["hook", "training", "adapter"],
)
def test_a_changed_layer_is_left_alone(change):
    model = build()
    change(model)
    with fast_decoding(model) as served:
        assert served == LAYERS - 1


def test_hooks_on_all_modules_are_not_passed_by():
    hook = torch.nn.modules.module.register_module_forward_hook(lambda *_: None)
    with hook, fast_decoding(build()) as served:
        assert served == 0


def test_models_that_differ_only_in_their_heads_are_both_served():
    models = [build("Qwen2", num_attention_heads=n, num_key_value_heads=n) for n in (2, 4)]
    expected = torch.stack([logits(model) for model in models])
    with fast_decoding(torch.nn.ModuleList(models)) as served:
        assert torch.equal(torch.stack([logits(model) for model in models]), expected)
    assert served == 2 * LAYERS


def test_other_models_are_left_alone():
    for model in build("Granite"), build(attn_implementation="eager"), build().to("meta"):
        with fast_decoding(model) as served:
            assert served == 0


def test_a_release_that_changes_the_layer_is_left_alone(monkeypatch):
    monkeypatch.setattr(hf.models.llama.modeling_llama, "rotate_half", lambda x: x.flip(-1))
    with fast_decoding(build()) as served:
        assert served == 0


def test_the_layers_are_restored_after_an_error(steps):
    model = build()
    with pytest.raises(IndexError), fast_decoding(model):
        logits(model, PROMPT + 100)
    steps.clear()
    logits(model)
    assert not steps


def test_a_second_thread_does_not_share_the_buffers(monkeypatch, steps):
    model, results = build(), []
    expected, rotate = [logits(model, PROMPT + 1), logits(model)], _decoding_step.Workspace.rotate

    def interrupted(*arguments):
        monkeypatch.setattr(_decoding_step.Workspace, "rotate", rotate)
        other = threading.Thread(target=lambda: results.append(logits(model, PROMPT + 1)))
        other.start()
        other.join()
        rotate(*arguments)

    with fast_decoding(model):
        monkeypatch.setattr(_decoding_step.Workspace, "rotate", interrupted)
        results.append(logits(model))
    assert torch.equal(torch.stack(results), torch.stack(expected))
    assert set(steps) == {threading.current_thread()}
