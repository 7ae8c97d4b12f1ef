"""What the packages' conftest.py files share: seeds, and the devices to run on."""

import pytest
import torch
from hypothesis import HealthCheck, settings


def seed_hypothesis(max_examples=100):
    """The same examples on every run, however loaded the machine is."""
    settings.register_profile(
        "seeded",
        max_examples=max_examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))])
def device(request):
    return torch.device(request.param)
