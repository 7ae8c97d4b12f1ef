import pytest
import torch
from hypothesis import HealthCheck, settings

from fewbits.rng_tracker import destroy_model_parallel, get_cuda_rng_tracker

QUIET = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
settings.register_profile(
    "quick", settings(database=None, deadline=None), derandomize=True, suppress_health_check=QUIET
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def fresh_process_state():
    torch.manual_seed(0)
    yield
    get_cuda_rng_tracker().reset()
    destroy_model_parallel()


@pytest.fixture(params=["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))])
def device(request):
    return torch.device(request.param)
