"""Objects that the first release pickled whole keep working. The fixtures are never rewritten."""

from pathlib import Path

import pytest
import torch
from support import assert_bitwise
from torch import nn

from fewbits import scaling_meta
from fewbits.scaling_meta import Dtypes, ScalingMeta, ScalingTensor

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def stored():
    return torch.load(FIXTURES / "objects-v1.pt", weights_only=False)


def test_a_model_and_its_optimizer_take_the_step_that_the_first_release_took(stored):
    model = stored["model"]
    model(torch.tensor([[4.0, -2, 0, 1]])).sum().backward()
    stored["optimizer"].step()
    assert_bitwise(model.state_dict(), stored["one_step_later"])
    assert stored["state"].flattened_scaling_metas["input"]["amax_counters"].tolist() == [2, 2]
    kinds = [type(layer) for layer in scaling_meta.revert(model)]
    assert kinds == [nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear]


def test_a_monitor_and_a_report_keep_what_they_recorded(stored):
    assert stored["monitor"].history()["0", "input"]["scale"].tolist() == [64]
    assert stored["report"].recipes == {"0": "delayed", "1": "delayed"}
    assert stored["layer"].recipe == "rowwise"


def test_a_meta_carries_on_from_its_history(stored):
    stored["meta"].observe(7.0)
    stored["meta"].update()
    assert stored["meta"].amax.tolist() == [7, 3]
    assert stored["tensor"].float().tolist() == [3, -1]


def test_references_to_public_functions_and_classes_resolve(stored):
    assert len(stored["functions"]) == 15
    assert all(each is getattr(scaling_meta, each.__name__) for each in stored["functions"])


def test_a_scaling_tensor_loads_with_weights_only():
    with torch.serialization.safe_globals([Dtypes, ScalingMeta, ScalingTensor]):
        tensor = torch.load(FIXTURES / "scaling-tensor-v1.pt", weights_only=True)
    assert tensor.float().tolist() == [3, -1]
