import pytest
import torch.distributed as dist
from collector import pytest_collection_finish  # noqa: F401 (hook)
from common import device, seed, seed_hypothesis  # noqa: F401 (fixtures)
from oracles import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401 (hooks)

seed_hypothesis(max_examples=40)


@pytest.fixture(params=["delayed", "current", "rowwise", "block", "mxfp8"])
def recipe(request):
    return request.param


@pytest.fixture
def world():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()
