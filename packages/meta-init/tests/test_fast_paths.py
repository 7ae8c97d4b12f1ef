"""Shortcuts that change no value, so that only counting the work shows whether they are taken."""

from unittest import mock

import torch
from support import Built, deferred, elements_drawn, mlp
from torch import nn

from fewbits.meta_init import init_meta_context, materialize_module
from fewbits.meta_init._materialize import building
from fewbits.meta_init._record.call import Call
from fewbits.meta_init._rng import mersenne, reservations


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_a_long_distance_is_jumped_and_not_drawn():
    with spy(mersenne, "discard") as discard:
        mersenne.advanced(mersenne.state_of(torch.Generator()), 10**7)
    assert sum(call.args[1] for call in discard.call_args_list) < 10**5


def test_consecutive_draws_neither_move_the_generator_nor_jump(monkeypatch):
    monkeypatch.setattr(reservations, "EXACT_WORDS", 0)
    monkeypatch.setattr(reservations, "_STAND_INS", {})  # other tests used the same seed
    with init_meta_context(), spy(mersenne, "discard") as discard:
        model = mlp()
    assert discard.call_count == 0
    with spy(mersenne, "advanced") as advanced:
        materialize_module(model)
    assert advanced.call_count == 0


def test_a_draw_that_is_overwritten_is_never_made():
    model = deferred(Built, lambda self: setattr(self, "a", torch.rand(50).fill_(1)))
    with elements_drawn() as sizes:
        materialize_module(model)
    assert sizes == []


def test_common_ops_are_recorded_without_being_run():
    with spy(Call, "invoke") as invoke, init_meta_context():
        square = torch.ones(40, 40)
        (square @ square).mul_(2).bfloat16().sum()
    assert invoke.call_count == 0


def test_a_loop_that_reads_its_results_runs_each_op_once():
    with spy(Call, "invoke") as invoke, init_meta_context():
        total = torch.ones(1000)
        for _ in range(10):
            total.add_(1)[0].item()
    assert invoke.call_count == 11


def test_freed_memory_goes_back_to_the_system_only_after_temporaries():
    with spy(building, "return_freed_memory") as trim:
        materialize_module(deferred(nn.Linear, 512, 512, bias=False))
        assert trim.call_count == 0
        materialize_module(deferred(nn.Linear, 512, 512, bias=False), transform=lambda _, t: -t)
        assert trim.call_count == 1
