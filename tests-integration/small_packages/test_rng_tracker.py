"""Keyed initialisation and dropout on transformers' models."""

import pytest
import torch
import transformers

from fewbits.rng_tracker import dropout_step, init_model, key_dropout

SMALL = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "t5": SMALL | {"d_ff": 64, "d_kv": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    "gpt2": SMALL | {"bos_token_id": 1, "eos_token_id": 1},
    "bert": SMALL | {"intermediate_size": 64},
    "llama": SMALL | {"intermediate_size": 64},
    "mixtral": SMALL | {"intermediate_size": 64, "num_key_value_heads": 2},
}
TOKENS = torch.randint(1, 96, (4, 6), generator=torch.Generator().manual_seed(0))


def build(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS.get(kind, SMALL), **settings)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModel
    return auto.from_config(config).train()


@pytest.mark.parametrize("kind", CONFIGS)
def test_init_model_draws_from_the_models_own_distributions(kind, device):
    torch.manual_seed(0)
    own, keyed = build(kind), init_model(build(kind).to(device), 1).cpu()
    with torch.device("meta"):
        empty = build(kind)
    empty.to_empty(device="cpu").tie_weights()
    init_model(empty, 1)
    for tensors in torch.nn.Module.named_parameters, torch.nn.Module.named_buffers:
        torch.testing.assert_close(dict(tensors(empty)), dict(tensors(keyed)), rtol=0, atol=0)
    for (name, ours), theirs in zip(keyed.named_parameters(), own.parameters(), strict=True):
        assert torch.equal(ours == 0, theirs == 0), name
        error = 5 * theirs.std() / theirs.numel() ** 0.5  # Five standard errors of a difference
        assert abs(ours.std() - theirs.std()) <= error, name
        assert abs(ours.mean() - theirs.mean()) <= error * 2**0.5, name


@pytest.mark.parametrize(
    ("kind", "attention"),
    [("t5", "T5Attention"), ("gpt2", "GPT2Attention"), ("bert", "BertSelfAttention")],
)
def test_attention_dropout_is_reported_and_nothing_else(kind, attention):
    model = build(kind)
    with pytest.warns(UserWarning, match="still depends on the layout"):
        unreached = key_dropout(model, 1)
    assert set(unreached) == {n for n, m in model.named_modules() if type(m).__name__ == attention}


def keyed_t5(device):
    model = init_model(build("t5").to(device), 1)
    for module in model.modules():
        if isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    assert key_dropout(model, 1) == {}
    return model


def run(model, samples):
    tokens = TOKENS[samples].to(model.device)
    with dropout_step(3, samples):
        return model(input_ids=tokens, labels=tokens, use_cache=False)


def test_t5s_twice_called_dropout_gets_independent_masks(device):
    model, kept = keyed_t5(device), []
    model.encoder.dropout.register_forward_hook(lambda m, x, y: kept.append(y != 0))
    run(model, [0, 1, 2, 3])
    first, second = kept
    agreement = (first == second).float().mean()
    assert abs(agreement - 0.82) < 4 * (0.82 * 0.18 / first.numel()) ** 0.5  # 0.9^2 + 0.1^2


@pytest.mark.parametrize("reentrant", [False, True])
def test_t5_in_checkpointed_microbatches_has_the_whole_batchs_gradients(device, reentrant):
    whole, split = keyed_t5(device), keyed_t5(device)
    split.gradient_checkpointing_enable({"use_reentrant": reentrant})
    run(whole, [0, 1, 2, 3]).loss.backward()
    for loss in [run(split, samples).loss for samples in ([3, 0], [1, 2])]:
        (loss / 2).backward()
    for ours, expected in zip(split.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama", "opt", "t5"])
def test_functional_dropout_ignores_the_batch_split_and_the_attention_function(kind, device):
    outputs = []
    for attention, batches in ("eager", [[0, 1, 2, 3]]), ("sdpa", [[0], [1, 2, 3]]):
        torch.manual_seed(0)
        model = build(kind, attention_dropout=0.2, attn_implementation=attention).to(device)
        assert model.config._attn_implementation == attention
        flattened = ["decoder.layers.*"] if kind == "opt" else []
        assert key_dropout(model, 1, functional=True, flattened=flattened) == {}
        outputs.append(torch.cat([last_states(model, samples) for samples in batches]))
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(outputs[0], last_states(model.eval(), [0, 1, 2, 3]), atol=1e-3)


def last_states(model, samples):
    tokens = TOKENS[samples].to(model.device)
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with dropout_step(3, samples):
        return model(tokens, **decoder)[0]


def test_an_attention_kernel_of_another_library_is_reported():
    model = build("llama", attention_dropout=0.2)
    model.config._attn_implementation = "flash_attention_2"
    with pytest.warns(UserWarning, match="attention_dropout=0.2"):
        assert len(key_dropout(model, 1, functional=True)) == 2
