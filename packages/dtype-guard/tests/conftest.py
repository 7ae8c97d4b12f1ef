import pytest
import torch
from hypothesis import HealthCheck, settings

QUICK = settings(max_examples=60, derandomize=True, database=None, deadline=None)
settings.register_profile("quick", QUICK, suppress_health_check=list(HealthCheck))
settings.load_profile("quick")

DEVICES = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["set_data", "swap", "overwrite"])
def conversion_mode(request):
    """nn.Module has three ways to put a converted parameter in place."""
    torch.__future__.set_swap_module_params_on_conversion(request.param == "swap")
    torch.__future__.set_overwrite_module_params_on_conversion(request.param == "overwrite")
    yield request.param
    torch.__future__.set_swap_module_params_on_conversion(False)
    torch.__future__.set_overwrite_module_params_on_conversion(False)
