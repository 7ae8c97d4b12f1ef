"""Files from released versions must keep opening. The fixtures are never rewritten."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import assert_same, pickled
from torch import nn

from fewbits.dtype_guard import (
    DTypeInvariantTensor,
    ParallelParameter,
    SlicesPair,
    _module_guard,
    _output_cast,
    _subclass,
    audit,
    guard,
)

FIXTURES = Path(__file__).parent / "fixtures"
VALUES = torch.tensor([0.1, 1.001])


def test_a_version_1_state_dict_opens_with_weights_only():
    state = torch.load(FIXTURES / "state-dict-v1.pt", weights_only=True)
    assert type(state["table"]) is type(state["both"]) is DTypeInvariantTensor
    assert type(state["0.weight"]) is torch.Tensor
    assert_same(state["table"], VALUES)


def test_a_version_1_model_opens_and_is_still_guarded():
    model = torch.load(FIXTURES / "model-v1.pt", weights_only=False)
    model.register_load_state_dict_pre_hook(lambda *_: None)
    state = {key: tensor.data.double() for key, tensor in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    model.half()
    for tensor in model.table, model.both, model[0].bias:
        assert_same(tensor, VALUES)
    assert isinstance(model.both, ParallelParameter)
    assert isinstance(model.both, DTypeInvariantTensor)
    weight = model[0].weight
    assert weight.dtype == torch.float16
    tied, sharded = weight.get_tied_info(), weight.get_sharded_info()
    assert (tied.name, tied.root_module, tied.global_ranks) == ("0.weight", model, (0, 1))
    assert tied.reduce_op == torch.distributed.ReduceOp.SUM
    assert sharded.local_global_slices_pairs == (((slice(0, 2),), (slice(2, 4),)),)
    assert (sharded.global_ranks, sharded.unsharded_shape) == ((0, 1), (4, 1))
    assert audit(model) == []


def test_a_version_1_model_still_casts_its_outputs_and_knows_its_slices():
    model = torch.load(FIXTURES / "cast-outputs-v1.pt", weights_only=False)
    model[0].register_forward_hook(lambda *_: None)
    assert [layer.weight.dtype for layer in model] == [torch.float32, torch.bfloat16]
    assert model(torch.tensor([1])).dtype == torch.bfloat16
    pairs = model[1].weight.get_sharded_info().local_global_slices_pairs
    assert pairs == (SlicesPair((slice(None),), (slice(2, 4),)),)


@pytest.mark.parametrize(
    ("module", "constant", "build"),
    [
        (_subclass, "PICKLE_VERSION", lambda: DTypeInvariantTensor(VALUES)),
        (_module_guard, "STATE_VERSION", lambda: guard(nn.Linear(1, 1), "bias")),
        (_output_cast, "STATE_VERSION", lambda: guard(nn.Linear(1, 1), "*", cast_outputs=True)),
    ],
)
def test_a_file_from_a_later_release_asks_for_an_upgrade(module, constant, build, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(module, constant, 99)
        stored = pickle.dumps(build())
    with pytest.raises(ValueError, match=r"format 99.*Upgrade fewbits-dtype-guard"):
        pickle.loads(stored)


def test_a_tensor_of_an_unknown_class_is_refused():
    class Damaged:
        def __reduce__(self):
            return _subclass._unpickle, (1, torch.Tensor, VALUES, False)

    with pytest.raises(ValueError, match="damaged"):
        pickled(Damaged())


def test_a_plain_guarded_models_state_dict_opens_without_this_package():
    file = io.BytesIO()
    torch.save(guard(nn.Linear(1, 1), "bias").state_dict(), file)
    assert b"fewbits" not in file.getvalue()


def test_importing_patches_nothing_and_a_stored_model_compiles_in_a_new_process():
    script = f"""
import sys, torch
watched = torch.nn.Module, torch.Tensor
before = [dict(vars(kind)) for kind in watched]
import fewbits.dtype_guard
assert before == [dict(vars(kind)) for kind in watched]
assert not torch.nn.modules.module._global_parameter_registration_hooks
table = torch.load({str(FIXTURES / "state-dict-v1.pt")!r})["table"]
fewbits.dtype_guard.DTypeInvariantTensor(table)
assert "torch._dynamo" not in sys.modules and not torch.cuda.is_initialized()
assert torch.equal(torch.compile(lambda: table * 2, backend="aot_eager")(), table * 2)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
