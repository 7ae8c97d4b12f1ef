import pytest
from common import device, seed, seed_hypothesis  # noqa: F401 (fixtures)
from oracles import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401 (hooks)

seed_hypothesis(max_examples=40)


@pytest.fixture(params=["delayed", "current", "rowwise", "block", "mxfp8"])
def recipe(request):
    return request.param
