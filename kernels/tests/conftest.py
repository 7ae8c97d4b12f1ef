"""The ``path`` fixture runs a test once on each back end and instruction set."""

import dataclasses
import functools
import os

import pytest
from hypothesis import HealthCheck, settings
from runner import BUILDS, Runner

from fewbits.kernels import _cpu, _native_library, backend
from fewbits.kernels._native_library import Isa

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--builds",
        default="reference,installed,simde,qemu,clang",
        help=f"where kernels run: any of reference, installed, {', '.join(BUILDS)}",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "native: the test compares with the reference back end")


def pytest_generate_tests(metafunc):
    if "path" not in metafunc.fixturenames:
        return
    library = _native_library.load()
    installed = (Isa.SCALAR,) if isinstance(library, str) else library.supported
    isas = {"reference": (None,), "installed": installed}
    isas |= {name: build.isas for name, build in BUILDS.items()}
    names = metafunc.config.getoption("builds").split(",")
    if metafunc.definition.get_closest_marker("native"):
        names = [name for name in names if name != "reference"]
    paths = [(name, isa) for name in names for isa in isas[name]]
    ids = [name if isa is None else f"{name}-{isa.name.lower()}" for name, isa in paths]
    metafunc.parametrize("path", paths, ids=ids, indirect=True)


def unavailable(reason):
    # In CI a missing tool must not quietly shrink the matrix.
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def runners(tmp_path_factory):
    started = {}

    def get(name):
        if name not in started:
            started[name] = None
            if missing := BUILDS[name].missing():
                started[name] = f"the {name} build needs {missing}"
            else:
                started[name] = Runner(BUILDS[name], tmp_path_factory.mktemp(name))
        assert started[name], f"the {name} build failed in an earlier test"
        if isinstance(started[name], str):
            unavailable(started[name])
        return started[name]

    yield get
    complaints = [runner.close() for runner in started.values() if isinstance(runner, Runner)]
    assert not any(complaints), complaints


@pytest.fixture
def library():
    library = _native_library.load()
    if isinstance(library, str):
        unavailable(library)
    return library


@pytest.fixture
def path(request, runners, monkeypatch):
    name, isa = request.param
    if name == "installed":
        capped = dataclasses.replace(request.getfixturevalue("library"), isa=isa)
        monkeypatch.setattr(_native_library, "load", lambda: capped)
    elif name != "reference":
        request.getfixturevalue("library")
        monkeypatch.setattr(_cpu, "launch", functools.partial(runners(name).launch, isa))
    with backend("reference" if name == "reference" else "cpu"):
        yield
