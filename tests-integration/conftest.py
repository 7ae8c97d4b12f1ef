import pytest
import torch
from collector import pytest_collection_finish  # noqa: F401 (hook)
from oracles import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401 (hooks)


@pytest.fixture(params=["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))])
def device(request):
    return torch.device(request.param)


def pytest_configure(config):
    config.addinivalue_line("markers", "all_gpus: the test starts a rank on each visible GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("all_gpus") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
