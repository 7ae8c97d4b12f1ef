"""choose_schemes and its knapsack, against exhaustive search."""

import copy
import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import TinyLM, quantized_names, snapshot
from torch import nn

from fewbits.fp_quant import choose_schemes, evaluate, quantize_model
from fewbits.fp_quant._quality import knapsack
from fewbits.fp_quant._quality.sensitivity import sensitivities

OPTIONS = st.lists(st.tuples(st.integers(1, 30), st.integers(0, 30)), min_size=1, max_size=3)
TOKENS = torch.randint(11, (8, 16), generator=torch.Generator().manual_seed(0))


def totals(items, choice):
    return [sum(item[pick][i] for item, pick in zip(items, choice, strict=True)) for i in (0, 1)]


def solved(items, budget):
    sizes, losses = ([[option[i] for option in item] for item in items] for i in (0, 1))
    return totals(items, knapsack.best_choice(sizes, losses, budget))


@given(st.lists(OPTIONS, min_size=1, max_size=5), st.integers(0, 60))
def test_the_knapsack_is_exact(items, spare):
    budget = sum(min(item)[0] for item in items) + spare
    every = (totals(items, c) for c in itertools.product(*(range(len(item)) for item in items)))
    size, loss = solved(items, budget)
    assert size <= budget
    assert loss == min(loss for size, loss in every if size <= budget)


def test_a_thinned_knapsack_stays_within_the_budget_and_near_the_best(monkeypatch):
    draw = random.Random(0).randrange
    items = [[(100, (gain := draw(1, 500)) + draw(50)), (100 + gain, 0)] for _ in range(60)]
    best = solved(items, 13_000)[1]
    monkeypatch.setattr(knapsack, "MAX_STATES", 256)
    size, loss = solved(items, 13_000)
    assert size <= 13_000
    assert best <= loss < 1.01 * best


def test_the_estimate_is_close_to_the_measured_divergence():
    model = nn.Sequential(nn.Embedding(500, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 500))
    inputs = torch.randint(500, (16, 1, 64)).unbind()
    rounded = copy.deepcopy(model)
    quantize_model(rounded, "mxfp4", skip="3", progress=False)
    error = rounded[1].weight.dequantize() - model[1].weight.detach()
    estimate = sensitivities(model, ["1.weight"], inputs)["1.weight"].loss(error)
    assert estimate == pytest.approx(evaluate(model, rounded, inputs).kl, rel=0.2)


class Branches(nn.Module):
    def __init__(self, gains):
        super().__init__()
        self.gains, self.layers = gains, nn.ModuleList(nn.Linear(64, 64) for _ in gains)

    def forward(self, x):
        return sum(gain * layer(x) for gain, layer in zip(self.gains, self.layers, strict=True))


@pytest.mark.parametrize("as_function", [False, True])
def test_the_bits_go_to_the_layers_that_matter(as_function, grad_mode):
    with torch.inference_mode(False):
        model, x = Branches([1, 100, 1, 5]), torch.randn(64, 64)
    calibration = (lambda: model(x)) if as_function else [x]
    choice = choose_schemes(model, calibration, bits=5.4, progress=False)
    assert list(choice.values()) == ["nvfp4", "mxfp6", "nvfp4", "mxfp6"]


@pytest.mark.parametrize("bits", [5.0, 5.5, 6.3, 7, 20])
def test_the_budget_holds_with_ties_and_ragged_blocks_and_the_model_is_untouched(bits):
    model = TinyLM()
    model.out.weight.grad = gradient = torch.ones(32, 41)
    before = snapshot(model)
    choice = choose_schemes(model, TOKENS.split(4), bits=bits, progress=False)
    assert snapshot(model) == before
    assert [p.grad for p in model.parameters() if p.grad is not None] == [gradient]
    report = quantize_model(model, choice, progress=False)
    assert 8 * report.packed_nbytes <= bits * 3 * 32 * 41
    assert len(report.layers) == 3


def test_a_budget_that_is_met_exactly_is_used():
    model, x = Branches([1, 2]), torch.randn(8, 64)
    options = {"schemes": ["mxfp4", "mxfp8"], "progress": False}
    assert [*choose_schemes(model, [x], bits=6.25, **options).values()] == ["mxfp4", "mxfp8"]
    assert [*choose_schemes(model, [x], bits=6.249, **options).values()] == ["mxfp4", "mxfp4"]
    with pytest.raises(ValueError, match=r"at least 4\.25 bits"):
        choose_schemes(model, [x], bits=4.249, **options)


def test_a_name_that_ends_another_takes_only_its_own_weight():
    inner = [nn.Sequential(nn.Linear(32, 32)) for _ in range(2)]
    model = nn.Sequential(nn.Linear(32, 32), *inner)
    choice = choose_schemes(model, [torch.randn(9, 32)], bits=5.5, skip="2", progress=False)
    quantize_model(model, choice, progress=False)
    assert quantized_names(model) == ["0.weight", "1.0.weight"]
    assert choice["0.weight"] != choice["1.0.weight"] == str(model[1][0].weight.scheme)


@pytest.mark.parametrize(
    ("calibration", "options", "cause"),
    [
        ([torch.full((2, 64), torch.nan)], {}, "gradient of 'layers.0.weight' is not finite"),
        ([torch.ones(2, 3)], {}, "on calibration input 0, failed"),
        ([], {}, "choose_schemes: calibration holds no inputs"),
        (lambda: None, {}, "never called the model"),
        ([], {"bits": float("nan")}, "bits must be a number above 0"),
        ([], {"schemes": "nvfp4"}, "schemes must list"),
    ],
)
def test_bad_arguments_are_named(calibration, options, cause):
    with pytest.raises(ValueError, match=cause):
        choose_schemes(Branches([1]), calibration, **{"bits": 6, "progress": False} | options)
