import pytest
from collector import pytest_collection_finish  # noqa: F401 (hook)
from common import device, seed, seed_hypothesis  # noqa: F401 (fixtures)
from oracles import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401 (hooks)

from fewbits.rng_tracker import destroy_model_parallel, initialize_rng_tracker

seed_hypothesis()


@pytest.fixture(autouse=True)
def fresh_process_state():
    yield
    initialize_rng_tracker(force_reset=True)
    destroy_model_parallel()
