"""The ``path`` fixture runs a test once on each back end and instruction set.

The ``device`` fixture runs it once on each device present.
"""

import dataclasses
import functools
import os

import bochs
import cublas_stand_ins
import cuda_emulator
import cuda_tools
import pytest
import torch
from collector import pytest_collection_finish  # noqa: F401 (hook)
from gpu_relay import GpuRelay
from hypothesis import HealthCheck, settings
from oracles import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401 (hooks)
from runner import BUILDS, NATIVE_ISAS, Program, Runner

from fewbits.kernels import backend
from fewbits.kernels._backends import cpu, cuda, dispatch
from fewbits.kernels._backends.cpu import extension
from fewbits.kernels._backends.cpu.extension import Isa
from fewbits.kernels._ops import grouped, transposed

GPUS = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
# Planned for a single multiprocessor, small tensors take the large tiles and the strided loops.
GPU_TARGETS = GPUS + [f"{gpu}-tiny" for gpu in GPUS[:1]]
TARGETS = {
    "reference": [None],
    "installed": NATIVE_ISAS,
    "gpu": GPU_TARGETS,
    "emulated": list(cuda_emulator.EMULATED_GPUS),
    **{name: build.isas for name, build in BUILDS.items()},
    **dict.fromkeys(bochs.BUILDS, (Isa.AVX512,)),
}
# Emulators are slow, so a level that adds only int8 kernels gets only the tests marked int8.
INT8_TARGETS = {
    **dict.fromkeys(("qemu", "sanitized_qemu"), (Isa.NEON_DOT,)),
    **dict.fromkeys(bochs.BUILDS, (Isa.AVX512_VNNI,)),
}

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
        default="reference,installed,qemu,bochs,gpu,emulated",
        help=f"where kernels run: any of {', '.join(TARGETS)}",
    )
    parser.addoption("--sweep", action="store_true", help="inspect many more CUDA kernels")
    parser.addoption("--nvrtc", help="the version of NVRTC that must be in use, such as 12.6")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda_tools: the test needs NVIDIA's tools, but no GPU")
    config.addinivalue_line("markers", "cuda: the test is only of the cuda back end")
    config.addinivalue_line("markers", "native: the test compares with the reference back end")
    config.addinivalue_line("markers", "bochs: the test is small enough to run on Bochs too")
    config.addinivalue_line("markers", "int8: the test is of the kernels for int8 activations")
    config.pluginmanager.register(PathSummary())


def emulation_of(name, target):
    if name in BUILDS:
        return BUILDS[name].emulation(target)
    return "bochs" if name in bochs.BUILDS else "the CPU" if name == "emulated" else None


def id_of(name, target):
    suffix = "-emulated" if emulation_of(name, target) and name != "emulated" else ""
    return f"{name}-{getattr(target, 'name', target)}".lower().removesuffix("-none") + suffix


def pytest_generate_tests(metafunc):
    if "path" not in metafunc.fixturenames:
        return
    names = metafunc.config.getoption("builds").split(",")
    if metafunc.definition.get_closest_marker("native"):
        names = [name for name in names if name != "reference"]
    if metafunc.definition.get_closest_marker("cuda"):
        names = [name for name in names if name in ("gpu", "emulated")]
    if not metafunc.definition.get_closest_marker("bochs"):
        names = [name for name in names if name not in bochs.BUILDS]
    paths = [(name, target) for name in names for target in TARGETS[name]]
    if metafunc.definition.get_closest_marker("int8"):
        paths = [path for path in paths if path[0] != "emulated"]  # CUDA has no such kernels
        paths += [(name, target) for name in names for target in INT8_TARGETS.get(name, ())]
    marks = {"emulated": pytest.mark.cuda_tools}
    cases = [pytest.param(path, marks=marks.get(path[0], ())) for path in paths]
    metafunc.parametrize("path", cases, ids=[id_of(*path) for path in paths], indirect=True)


class PathSummary:
    """Ends a run by saying where its tests passed, so that emulation is not taken for hardware."""

    def __init__(self):
        self._paths, self._passed = {}, {}

    def pytest_itemcollected(self, item):
        if "path" in item.fixturenames:
            self._paths[item.nodeid] = item.callspec.params["path"]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed and report.nodeid in self._paths:
            self._passed[self._paths[report.nodeid]] = None

    def pytest_terminal_summary(self, terminalreporter):
        places = {}
        for path in self._passed:
            emulation = emulation_of(*path)
            place = f"under emulation ({emulation})" if emulation else "on this machine's hardware"
            places.setdefault(place, []).append(id_of(*path).removesuffix("-emulated"))
        for place, ids in sorted(places.items()):
            terminalreporter.write_line(f"Kernels ran {place}: {', '.join(ids)}")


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
            if name in bochs.BUILDS:
                missing = bochs.missing(bochs.BUILDS[name])
            else:
                missing = BUILDS.get(name, cuda_emulator).missing()
            if missing:
                started[name] = f"the {name} build needs {missing}"
            elif name in bochs.BUILDS:
                started[name] = bochs.Bochs(bochs.BUILDS[name], tmp_path_factory.mktemp(name))
            elif name == "emulated":
                started[name] = cuda_emulator.Emulator(tmp_path_factory.mktemp(name))
            else:
                started[name] = Runner(BUILDS[name], tmp_path_factory.mktemp(name))
        assert started[name], f"the {name} build failed in an earlier test"
        if isinstance(started[name], str):
            unavailable(started[name])
        return started[name]

    yield get
    programs = [each for each in started.values() if isinstance(each, Program | bochs.Bochs)]
    complaints = [program.close() for program in programs]
    assert not any(complaints), complaints


@pytest.fixture
def library():
    library = extension.load()
    if isinstance(library, str):
        unavailable(library)
    return library


def with_kernels(name):
    """On a GPU that fell back to the reference, tests would pass and prove nothing."""
    device = torch.device(name)
    if device.type == "cuda" and (obstacle := cuda.driver.obstacle(device)):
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
    """Gives CPU tensors to the cuda back end, with this GPU and this way to run a launch."""
    monkeypatch.setattr(dispatch, "cpu", cuda)
    monkeypatch.setattr(extension, "load", lambda: None)
    cublas_stand_ins.install(monkeypatch)

    def reroute(gpu, run):
        monkeypatch.setattr(cuda.driver, "gpu_of", lambda _: gpu)
        monkeypatch.setattr(cuda.driver, "run", run)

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
        monkeypatch.setattr(extension, "load", lambda: capped)
    elif name == "gpu":
        request.getfixturevalue("poisoned_outputs")
        device = with_kernels(target.removesuffix("-tiny"))
        gpu = cuda.driver.gpu_of(device)
        gpu = gpu._replace(multiprocessors=1) if target.endswith("-tiny") else gpu
        request.getfixturevalue("reroute")(gpu, cuda.driver.run)
        relay = GpuRelay(device)
        for module, attribute in (dispatch, "cpu"), (grouped, "cuda"), (transposed, "cuda"):
            monkeypatch.setattr(module, attribute, relay)
    elif name == "emulated":
        request.getfixturevalue("poisoned_outputs")
        request.getfixturevalue("reroute")(cuda_emulator.EMULATED_GPUS[target], runners(name).run)
    elif name != "reference":
        request.getfixturevalue("library")
        monkeypatch.setattr(cpu, "launch", functools.partial(runners(name).launch, target))
    with backend("reference" if name == "reference" else "cpu"):
        yield
