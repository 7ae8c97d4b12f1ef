"""Bad arguments get errors that say what is wrong."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

import fewbits.rng_tracker as rng

KEY = rng.key(0, "refusals")


def replicated():
    rng.initialize_model_parallel()
    mesh = init_device_mesh(rng.get_cuda_rng_tracker().device.type, (1,))
    return DTensor.from_local(torch.ones(2, 4), mesh, [Replicate()])


def drop_a_scalar():
    rng.key_dropout(module := nn.Dropout(), 0)
    module(torch.ones(()))


def reshape_the_weight(module):
    module.weight = nn.Parameter(torch.zeros(1))


REFUSALS = {
    "global shape": lambda: rng.dropout(replicated(), 0.5, KEY, rows=torch.arange(3)),
    "knows its place": lambda: rng.normal_(replicated(), KEY, global_shape=(2, 4), offset=(0, 0)),
    "expected a tensor": lambda: rng.uniform_([0.0], KEY),
    "states must be a dict": lambda: rng.RNGStatesTracker().set_states([]),
    "needs a dense input": drop_a_scalar,
    "must be a dict, not 1": lambda: rng.key_dropout(nn.Dropout(), 0, sharded={"*": 1}),
    "removed or reshaped": lambda: rng.init_model(nn.Linear(2, 2), 0, init=reshape_the_weight),
    "model must be an nn.Module": lambda: rng.init_model("model", 0),
    "an id for each sample": lambda: rng.dropout_step(0, 8).__enter__(),
    "ids must be below": lambda: rng.dropout_step(0, [2**63]).__enter__(),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_argument_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message]()
