import gc

import pytest
import torch
from eager_comparison import differences, eager_and_deferred
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Built, deferred, eager, elements_drawn, mlp
from torch import nn

from fewbits.meta_init import init_meta_context, materialize_module
from fewbits.meta_init._record import fill
from fewbits.meta_init._rng import mersenne, reservations

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES += [torch.complex64, torch.complex128]


@settings(max_examples=12)
@given(seed=st.integers(0, 2**32), before=st.integers(0, 1300), extra=st.integers(-1, 1300))
def test_a_jump_leaves_the_bytes_that_drawing_leaves(seed, before, extra):
    generator = torch.Generator().manual_seed(seed)
    torch.rand(before, generator=generator)
    words = mersenne._SHORTEST_JUMP + extra
    jumped = mersenne.advanced(mersenne.state_of(generator), words)
    torch.rand(words, generator=generator)
    assert jumped == mersenne.state_of(generator)


@settings(max_examples=5)
@given(st.integers(2**30, 2**45), st.integers(2**30, 2**45))
def test_long_jumps_add_up(first, second):
    state = mersenne.state_of(torch.default_generator)
    in_two = mersenne.advanced(mersenne.advanced(state, first), second)
    assert in_two == mersenne.advanced(state, first + second)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_draws_of_every_short_length_and_some_long_ones(any_size, draw, dtype):
    def constructor(self):
        self.draws = [draw(size, dtype=dtype) for size in [*range(50), 1000, 4099, 70_001]]

    expected, model = eager_and_deferred(lambda: Built(constructor))
    assert differences(expected, materialize_module(model)) == []


@pytest.mark.parametrize("contexts", [1, 2])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_models_and_later_draws_are_those_of_eager_builds(any_size, contexts, order):
    *expected, later = eager(lambda: (mlp(), mlp(), torch.randn(5)))
    torch.manual_seed(0)
    models = []
    for _ in range(contexts):
        with init_meta_context():
            models += [mlp() for _ in range(2 // contexts)]
    state = torch.get_rng_state()
    for index in order:
        assert differences(expected[index], materialize_module(models[index])) == []
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(torch.randn(5), later)


def test_a_model_past_the_exact_limit_in_reverse_order():
    expected, model = eager_and_deferred(lambda: mlp(4, 1500))
    assert sum(p.numel() for p in model.parameters()) > 2 * reservations.EXACT_WORDS
    for layer in reversed(model):
        materialize_module(layer)
    assert differences(expected, model) == []


def test_a_layer_draws_only_its_own_final_values():
    def constructor(self):
        self.layers = nn.Sequential(nn.Linear(10**5, 10**5), nn.Linear(30, 20, bias=False))
        for layer in self.layers:
            nn.init.normal_(layer.weight)

    model = deferred(Built, constructor)
    with elements_drawn() as sizes:
        materialize_module(model.layers[1])
    assert sizes == [600]


def test_trunc_normal_with_wide_limits_is_recorded_without_drawing():
    with init_meta_context():
        terabytes = nn.init.trunc_normal_(torch.empty(10**6, 10**6), std=0.02)
    assert terabytes.is_meta


@pytest.mark.parametrize("dtype", DTYPES[:4], ids=str)
@pytest.mark.parametrize("deviations", [2, 3.5, 9, 12])
def test_trunc_normal_on_both_sides_of_that_shortcut(dtype, deviations):
    def constructor(self):
        limits = 1 - deviations * 0.1, 1 + deviations * 0.1
        self.a = nn.init.trunc_normal_(torch.empty(9000, dtype=dtype), 1, 0.1, *limits)

    expected, model = eager_and_deferred(lambda: Built(constructor))
    assert differences(expected, materialize_module(model)) == []


def test_a_state_saved_in_one_context_resumes_exactly_in_another(any_size):
    with init_meta_context():
        mlp()
        state = torch.get_rng_state()
    torch.manual_seed(5)
    with init_meta_context():
        torch.set_rng_state(state)
        model = mlp()
    assert differences(eager(lambda: (mlp(), mlp()))[1], materialize_module(model)) == []


@pytest.mark.parametrize("then", [tuple, gc.freeze])
def test_a_state_saved_inside_resumes_exactly_outside(any_size, then):
    def build():
        return torch.rand(50), torch.get_rng_state(), torch.rand(50), then()

    torch.set_rng_state(deferred(build)[1])
    assert torch.equal(torch.rand(50), eager(build)[2])


def test_a_kernel_that_draws_another_amount_is_an_error(monkeypatch):
    monkeypatch.setattr(fill, "_words_drawn", lambda *args: 7)
    with pytest.raises(RuntimeError, match=r"aten\.uniform_.*more or fewer random numbers"):
        materialize_module(deferred(mlp))


def test_states_that_differ_only_in_a_spare_normal_are_kept_apart(any_size):
    for first in lambda: torch.rand(4), lambda: torch.randn(1):  # four words each
        _, _, expected = eager(lambda first=first: (first(), mlp(), torch.randn(1)))
        deferred(lambda first=first: (first(), mlp()))
        assert torch.equal(torch.randn(1), expected)
