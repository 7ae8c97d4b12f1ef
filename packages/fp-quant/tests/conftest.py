import pytest
import torch
from collector import pytest_collection_finish  # noqa: F401 (hook)
from common import device, seed, seed_hypothesis  # noqa: F401 (fixtures)
from oracles import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401 (hooks)

seed_hypothesis()


@pytest.fixture(params=[torch.enable_grad, torch.no_grad, torch.inference_mode])
def grad_mode(request):
    """Ops reach a tensor subclass by a different route in each mode."""
    with request.param():
        yield
