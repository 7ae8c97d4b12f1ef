import pytest
from collector import pytest_collection_finish  # noqa: F401 (hook)
from common import device, seed, seed_hypothesis  # noqa: F401 (fixtures)
from oracles import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401 (hooks)

from fewbits.meta_init._record import recorder
from fewbits.meta_init._rng import reservations

seed_hypothesis()


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """Small models take shortcuts. "large" closes them, so that small tests reach the rest."""
    if request.param == "large":
        monkeypatch.setattr(reservations, "EXACT_WORDS", 0)
        monkeypatch.setattr(recorder, "_KEPT_BYTES", -1)
