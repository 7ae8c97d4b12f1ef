import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from fewbits.rng_tracker import init_model


def initialised(before=lambda: None):
    def init(module):
        before()
        nn.init.trunc_normal_(module.weight)

    return init_model(nn.Linear(8, 8), 1, init=init).weight


def test_threads_may_leave_init_model_in_the_order_in_which_they_entered():
    expected, original = initialised(), nn.init._no_grad_trunc_normal_
    first_is_in, second_is_in = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(initialised, lambda: (first_is_in.set(), second_is_in.wait(60)))
        assert first_is_in.wait(60)
        second = initialised(lambda: (second_is_in.set(), first.result()))
    assert torch.equal(first.result(), expected)
    assert torch.equal(second, expected)
    assert nn.init._no_grad_trunc_normal_ is original
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_an_initialiser_may_change_its_draws_with_apply_():
    doubled = init_model(nn.Linear(8, 8), 1, init=lambda m: m.weight.data.apply_(lambda v: 2 * v))
    assert torch.equal(doubled.weight, 2 * init_model(nn.Linear(8, 8), 1).weight)
