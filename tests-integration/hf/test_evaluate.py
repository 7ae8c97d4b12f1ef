"""evaluate, against scipy, torch and transformers' own losses."""

import copy
import math
import weakref

import pytest
import scipy.special
import scipy.stats
import torch
import torch.nn.functional as F
from tiny_models import TOKENS, build
from torch import nn

from fewbits.fp_quant import evaluate, quantize_model

WINDOWS = torch.randint(99, (6, 12), generator=torch.Generator().manual_seed(0))


def pair(original):
    model = copy.deepcopy(original)
    quantize_model(model, "mxfp4", progress=False)
    return original.requires_grad_(False), model.requires_grad_(False)


@pytest.mark.parametrize("batch", [1, 4])
def test_the_means_and_errors_are_scipys(batch):
    original, model = pair(build("llama", initializer_range=0.2))
    result = evaluate(original, model, WINDOWS.split(batch))
    p, q = (each(WINDOWS).logits[:, :-1].double().softmax(-1) for each in (original, model))
    kl = scipy.special.rel_entr(p.numpy(), q.numpy()).sum(-1).mean(1)
    same = (p.argmax(-1) == q.argmax(-1)).double().mean(1).numpy()
    losses = torch.stack([model(row, labels=row).loss for row in WINDOWS.split(1)]).numpy()
    perplexity = math.exp(losses.mean())
    assert (result.tokens, result.cosine) == (6 * 11, None)
    assert 0 < same.mean() < 1
    for name, mean, error in (
        ("kl", kl.mean(), scipy.stats.sem(kl)),
        ("top1_agreement", same.mean(), scipy.stats.sem(same)),
        ("perplexity", perplexity, perplexity * scipy.stats.sem(losses)),
    ):
        assert getattr(result, name) == pytest.approx(mean, rel=1e-4)
        assert getattr(result, f"{name}_error") == pytest.approx(error, rel=1e-3)
    loss = original(WINDOWS, labels=WINDOWS).loss
    assert result.original_perplexity == pytest.approx(math.exp(loss), rel=1e-4)
    assert f"kl={result.kl:.5g} +- " in repr(result)


@pytest.mark.parametrize("left", [False, True])
def test_padding_changes_nothing(left):
    original, model = pair(build("llama", initializer_range=0.2))
    rows = [WINDOWS[0, :5], WINDOWS[1], WINDOWS[2, :1]]
    side = "left" if left else "right"
    ids, mask = (
        nn.utils.rnn.pad_sequence(each, batch_first=True, padding_side=side)
        for each in (rows, [torch.ones_like(row) for row in rows])
    )
    padded = evaluate(original, model, [{"input_ids": ids, "attention_mask": mask}])
    for name, value in vars(evaluate(original, model, [row[None] for row in rows])).items():
        assert getattr(padded, name) == (value and pytest.approx(value, rel=1e-3)), name
    assert padded.tokens == 4 + 11


@pytest.mark.parametrize("kind", ["llama", "bert", "t5", "vit"])
def test_labels_give_the_perplexity_of_transformers_loss(kind):
    original, model = pair(build(kind))
    batch = {"input_ids": WINDOWS, "labels": WINDOWS.flip(0).masked_fill(WINDOWS < 40, -100)}
    if kind == "vit":
        batch = {"pixel_values": torch.randn(3, 3, 8, 8), "labels": torch.tensor([0, 1, 1])}
    result = evaluate(original, model, [batch])
    assert result.perplexity == pytest.approx(math.exp(model(**batch).loss), rel=1e-4)
    assert result.kl > 0


def test_a_masked_language_model_has_no_perplexity_without_labels():
    result = evaluate(*pair(build("bert")), [WINDOWS[:1]])
    assert (result.tokens, result.perplexity, result.kl_error) == (12, None, None)


def test_a_model_without_logits_gets_the_cosine_of_its_unpadded_positions():
    original, model = pair(build("bert", initializer_range=0.2).bert)
    batch = {"input_ids": TOKENS, "attention_mask": torch.tensor([[1, 1, 1, 0, 0], [1] * 5])}
    cosines = F.cosine_similarity(original(**batch)[0], model(**batch)[0], -1)
    result = evaluate(original, model, [batch])
    assert (result.tokens, result.kl) == (8, None)
    assert result.cosine == pytest.approx(
        cosines[batch["attention_mask"] == 1].mean().item(), abs=1e-6
    )
    assert result.cosine < 0.999


def test_a_plain_module_has_logits_if_it_maps_tokens_to_its_vocabulary():
    layers = nn.Embedding(99, 32), nn.Dropout(0.5), nn.Linear(32, 32), nn.Linear(32, 99)
    model = nn.Sequential(*layers)
    result = evaluate(model, copy.deepcopy(model), [WINDOWS])
    assert model.training
    loss = F.cross_entropy(model.eval()(WINDOWS)[:, :-1].mT, WINDOWS[:, 1:]).item()
    assert (result.kl, result.perplexity) == (0, pytest.approx(math.exp(loss), rel=1e-5))
    assert evaluate(model[:3], model[:3], [WINDOWS]).cosine == pytest.approx(1)


def test_masked_tokens_do_no_harm_and_nan_is_not_hidden():
    original = nn.Sequential(nn.Embedding(99, 32), nn.Linear(32, 99)).requires_grad_(False)
    original[1].bias[98] = -torch.inf
    model = copy.deepcopy(original)
    assert evaluate(original, model, [TOKENS]).kl == 0
    model[1].bias[0] = torch.nan
    assert math.isnan(evaluate(original, model, [TOKENS]).kl)


def test_a_token_without_a_logit_spoils_only_the_perplexity():
    result = evaluate(*pair(build("llama")), [{"input_ids": TOKENS, "labels": TOKENS}])
    original, model = pair(build("llama"))
    original.lm_head = model.lm_head = nn.Linear(64, 50)
    narrow = evaluate(original, model, [TOKENS])
    assert result.perplexity < narrow.perplexity == math.inf > narrow.kl > 0


def test_only_one_inputs_logits_are_held():
    original, model = pair(build("llama"))
    seen, held = [], []

    def watch(_, __, logits):
        held.append(sum(reference() is not None for reference in seen))
        seen.append(weakref.ref(logits))

    for each in original, model:
        each.lm_head.register_forward_hook(watch)
    evaluate(original, model, iter(WINDOWS.split(1)))
    assert held == [0, 1] * 6


@pytest.mark.parametrize(
    ("vocabulary", "inputs", "cause"),
    [
        (100, [TOKENS], r"shape \(2, 5, 100\), and the original \(2, 5, 99\)"),
        (99, TOKENS, r"pass \[batch\]"),
        (99, ["text"], "on input 0, needs a tensor or a dict of keyword arguments, not str"),
        (99, [], "no position to score"),
        (99, [TOKENS, TOKENS + 99], "the original, on input 1, failed with IndexError"),
    ],
)
def test_what_cannot_be_compared_is_refused(vocabulary, inputs, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        evaluate(build("llama"), build("llama", vocab_size=vocabulary), inputs)


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("tail", [nn.Identity(), nn.Flatten(0)], ids=["column", "vector"])
@torch.no_grad()
def test_a_model_that_gives_one_number_gets_the_cosine_of_all_its_numbers(tail, batch):
    original, model = (nn.Sequential(nn.Linear(8, 1), tail) for _ in range(2))
    x = torch.randn(12, 8)
    result = evaluate(original, model, x.split(batch))
    cosine = F.cosine_similarity(original(x).flatten(), model(x).flatten(), 0)
    assert (result.tokens, result.cosine) == (12, pytest.approx(cosine.item(), abs=1e-6))
