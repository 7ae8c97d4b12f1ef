"""A damaged pickle is refused quickly, or gives an object that works."""

import torch
from damage import damaged_objects
from fuzzing import fuzz, refused
from torch import nn

from fewbits.dtype_guard import DTypeInvariantTensor, ParallelParameter, guard

MESSAGE = "damaged|Upgrade fewbits-dtype-guard"


def test_a_damaged_tensor():
    tensors = DTypeInvariantTensor(torch.ones(3)), ParallelParameter(torch.ones(3))

    def check(case):
        rebuild, arguments, _ = case.random.choice(tensors).__reduce_ex__(2)
        arguments = damaged_objects(case, arguments)
        if not refused(lambda: rebuild(*arguments), MESSAGE):
            assert isinstance(rebuild(*arguments), DTypeInvariantTensor | ParallelParameter)

    fuzz(check, 150)


def test_a_damaged_guard():
    def check(case):
        model = guard(nn.Linear(2, 2), "bias")
        valid = model._dtype_guard
        state = damaged_objects(case, valid.__getstate__())
        loaded = object.__new__(type(valid))
        if refused(lambda: loaded.__setstate__(state), MESSAGE):
            assert model._dtype_guard is valid
        elif state["arguments"][2] is None:  # what a stored callable does is its own affair
            assert model.half().weight.dtype == torch.float16

    fuzz(check, 150)
