import pytest
import torch
from collector import pytest_collection_finish  # noqa: F401 (hook)
from common import device, seed, seed_hypothesis  # noqa: F401 (fixtures)
from oracles import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401 (hooks)

seed_hypothesis(max_examples=60)


@pytest.fixture(params=["set_data", "swap", "overwrite"])
def conversion_mode(request):
    """nn.Module has three ways to put a converted parameter in place."""
    torch.__future__.set_swap_module_params_on_conversion(request.param == "swap")
    torch.__future__.set_overwrite_module_params_on_conversion(request.param == "overwrite")
    yield request.param
    torch.__future__.set_swap_module_params_on_conversion(False)
    torch.__future__.set_overwrite_module_params_on_conversion(False)
