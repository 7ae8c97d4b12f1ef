"""The ``path`` fixture runs a test once on each back end and instruction set.

The ``device`` fixture runs it once on each device present.
"""

import dataclasses
import functools
import os

import cuda_emulator
import cuda_tools
import pytest
import torch
from gpu_relay import GpuRelay
from hypothesis import HealthCheck, settings
from oracles import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401 (hooks)
from runner import BUILDS, Program, Runner

from fewbits.kernels import _backends, _cpu, _cuda, _native_library, backend
from fewbits.kernels._native_library import Isa

GPUS = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
# Planned for a single multiprocessor, small tensors take the large tiles and the strided loops.
GPU_TARGETS = GPUS + [f"{gpu}-tiny" for gpu in GPUS[:1]]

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
        default="reference,installed,simde,qemu,clang,gpu,emulated",
        help=f"where kernels run: any of reference, installed, gpu, emulated, {', '.join(BUILDS)}",
    )
    parser.addoption("--sweep", action="store_true", help="inspect many more CUDA kernels")
    parser.addoption("--nvrtc", help="the version of NVRTC that must be in use, such as 12.6")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda_tools: the test needs NVIDIA's tools, but no GPU")
    config.addinivalue_line("markers", "native: the test compares with the reference back end")


def pytest_generate_tests(metafunc):
    if "path" not in metafunc.fixturenames:
        return
    library = _native_library.load()
    installed = (Isa.SCALAR,) if isinstance(library, str) else library.supported
    targets = {"reference": [None], "installed": installed, "gpu": GPU_TARGETS}
    targets["emulated"] = list(cuda_emulator.CARDS)
    targets |= {name: build.isas for name, build in BUILDS.items()}
    names = metafunc.config.getoption("builds").split(",")
    if metafunc.definition.get_closest_marker("native"):
        names = [name for name in names if name != "reference"]
    paths = [(name, target) for name in names for target in targets[name]]
    ids = [f"{name}-{getattr(t, 'name', t)}".lower().removesuffix("-none") for name, t in paths]
    marks = {"emulated": pytest.mark.cuda_tools}
    cases = [pytest.param(path, marks=marks.get(path[0], ())) for path in paths]
    metafunc.parametrize("path", cases, ids=ids, indirect=True)


def unavailable(reason):
    # In CI a missing tool must not quietly shrink the matrix.
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda_tools") and (missing := cuda_tools.missing()):
        unavailable(f"needs {missing}")


@pytest.fixture(scope="session")
def runners(tmp_path_factory):
    started = {}

    def get(name):
        if name not in started:
            started[name] = None
            if missing := BUILDS.get(name, cuda_emulator).missing():
                started[name] = f"the {name} build needs {missing}"
            elif name == "emulated":
                started[name] = cuda_emulator.Emulator(tmp_path_factory.mktemp(name))
            else:
                started[name] = Runner(BUILDS[name], tmp_path_factory.mktemp(name))
        assert started[name], f"the {name} build failed in an earlier test"
        if isinstance(started[name], str):
            unavailable(started[name])
        return started[name]

    yield get
    complaints = [runner.close() for runner in started.values() if isinstance(runner, Program)]
    assert not any(complaints), complaints


@pytest.fixture
def library():
    library = _native_library.load()
    if isinstance(library, str):
        unavailable(library)
    return library


def with_kernels(name):
    """On a GPU that fell back to the reference, tests would pass and prove nothing."""
    device = torch.device(name)
    if device.type == "cuda" and (obstacle := _cuda.driver.obstacle(device)):
        unavailable(obstacle)
    return device


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    return with_kernels(request.param)


@pytest.fixture(params=GPUS or [pytest.param(None, marks=pytest.mark.skip("needs a GPU"))])
def gpu(request):
    return with_kernels(request.param)


@pytest.fixture
def reroute(monkeypatch):
    """Gives CPU tensors to the cuda back end, with this card and this way to run a launch."""
    monkeypatch.setattr(_backends, "_cpu", _cuda)
    monkeypatch.setattr(_native_library, "load", lambda: None)

    def reroute(card, run):
        monkeypatch.setattr(_cuda.driver, "card_of", lambda _: card)
        monkeypatch.setattr(_cuda.driver, "run", run)

    return reroute


@pytest.fixture
def poisoned_outputs():
    """New tensors start as NaN or all ones, so that one that is not written cannot look right."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def path(request, runners, monkeypatch):
    name, target = request.param
    if name == "installed":
        capped = dataclasses.replace(request.getfixturevalue("library"), isa=target)
        monkeypatch.setattr(_native_library, "load", lambda: capped)
    elif name == "gpu":
        request.getfixturevalue("poisoned_outputs")
        device = with_kernels(target.removesuffix("-tiny"))
        card = _cuda.driver.card_of(device)
        card = card._replace(multiprocessors=1) if target.endswith("-tiny") else card
        request.getfixturevalue("reroute")(card, _cuda.driver.run)
        monkeypatch.setattr(_backends, "_cpu", GpuRelay(device))
    elif name == "emulated":
        request.getfixturevalue("poisoned_outputs")
        request.getfixturevalue("reroute")(cuda_emulator.CARDS[target], runners(name).run)
    elif name != "reference":
        request.getfixturevalue("library")
        monkeypatch.setattr(_cpu, "launch", functools.partial(runners(name).launch, target))
    with backend("reference" if name == "reference" else "cpu"):
        yield
