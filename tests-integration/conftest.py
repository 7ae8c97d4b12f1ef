import pytest
import torch


@pytest.fixture(params=["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))])
def device(request):
    return torch.device(request.param)
