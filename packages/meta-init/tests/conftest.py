import pytest
import torch
from hypothesis import HealthCheck, settings

from fewbits.meta_init import _randomness, _recorder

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


@pytest.fixture(params=["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """Small models take shortcuts. "large" closes them, so that small tests reach the rest."""
    if request.param == "large":
        monkeypatch.setattr(_randomness, "EXACT_WORDS", 0)
        monkeypatch.setattr(_recorder, "_KEPT_BYTES", -1)
