import pytest
import torch
from hypothesis import HealthCheck, settings

SLOW_IS_FINE = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=SLOW_IS_FINE,
)
settings.load_profile("seeded")
DEVICES = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["delayed", "current", "rowwise", "block", "mxfp8"])
def recipe(request):
    return request.param
