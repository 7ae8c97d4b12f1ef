import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=[torch.enable_grad, torch.no_grad, torch.inference_mode])
def grad_mode(request):
    """Ops reach a tensor subclass by a different route in each mode."""
    with request.param():
        yield


@pytest.fixture(params=["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))])
def device(request):
    return torch.device(request.param)
