import pytest
from common import device, seed, seed_hypothesis  # noqa: F401 (fixtures)

seed_hypothesis(max_examples=40)


@pytest.fixture(params=["delayed", "current", "rowwise", "block", "mxfp8"])
def recipe(request):
    return request.param
