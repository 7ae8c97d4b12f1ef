"""The launcher's calls, through the real cuda.bindings, to a stand-in for the driver."""

import os
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import mock_driver
import pytest
import torch

from fewbits.kernels._backends import cuda, dispatch, reference
from fewbits.kernels._backends.cuda import compiler, driver
from fewbits.kernels._backends.cuda.launch import Gpu

LAUNCHES = """
import ctypes, sys, threading
import mock_driver, torch
setting = mock_driver.load(sys.argv[1])
from fewbits.kernels import E4M3, Scheme, quantize_blocks
from fewbits.kernels._backends import cuda
from fewbits.kernels._backends.cuda import driver
from fewbits.kernels._backends.cuda.launch import DECODE_VALUES, Config, Launch
from fewbits.kernels._backends.structs import describe_format

def say(*words):
    ctypes.CDLL(None).fflush(None)
    print(*words, flush=True)

say(driver.obstacle(torch.device("cuda:0")))
x = torch.ones(1)
launch = Launch(DECODE_VALUES, Config(describe_format(E4M3), 90, x.dtype, True), 7, 64)
run = lambda launch, index: driver.run(launch, torch.device("cuda", index), x, None, x, 1 << 40)
say(x.data_ptr())
run(launch, 0)
try:
    run(launch._replace(grid=0), 0)
except RuntimeError as error:
    say(error)
run(launch, 1)
thread = threading.Thread(target=run, args=(launch, 0))
thread.start()
thread.join()
run(launch._replace(kernel=DECODE_VALUES._replace(in_struct=True), grid=1), 0)

say("matmuls")
packed, _ = quantize_blocks(torch.ones(48, 64), Scheme.parse("nvfp4"))
bound, room = mock_driver.bound_as_on_a_gpu(packed), torch.ones(40 * 64 + 1).bfloat16()
setting("out_of_memory").value, setting("printed_arguments").value = 1, 15
try:
    bound(room[:64])
except torch.OutOfMemoryError as error:
    say(error)
setting("out_of_memory").value = 0
bias = torch.ones(48)
for x, bias in 2 * [(room[:64], None), (room[:64], bias), (room[:-1].view(2, 20, 64), bias.half())]:
    out = bound(x, bias)
    assert (out.shape, out.dtype) == ((*x.shape[:-1], 48), x.dtype)
    cuda.linear(x, packed, bias, out)
assert [run is None for _, run in bound._binding.launches.values()] == [False] * 3
say("misaligned")
bound(room[1:65])
"""


@pytest.fixture(scope="module")
def transcript(tmp_path_factory):
    """What the child and the driver printed: first of plain launches, and then of matmuls."""
    library = mock_driver.build(tmp_path_factory.mktemp("driver"))
    paths = os.pathsep.join([str(Path(mock_driver.__file__).parent), *sys.path])
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths}
    command = [sys.executable, "-c", LAUNCHES, library]
    text = subprocess.check_output(command, text=True, env=environment)
    return [part.splitlines() for part in text.split("matmuls\n")]


@pytest.mark.cuda_tools
def test_each_device_and_thread_gets_its_context_stream_and_arguments(transcript):
    obstacle, x, *calls = transcript[0]
    assert obstacle == "None"
    prepare = "find decode_values", "allow 64 shared bytes"
    launch = f"launch 7 x 256 with 64 on stream {{}}: {x} 0 {x} {1 << 40}".format
    assert calls == [
        *("load in context 100", *prepare, launch(0)),
        "fewbits: cuLaunchKernel failed with <CUresult.CUDA_ERROR_INVALID_VALUE: 1>.",
        *("load in context 101", *prepare, launch(1 << 45)),
        launch(0),
        *(*prepare, launch(0).replace("launch 7", "launch 1")),
    ]


@pytest.mark.cuda_tools
def test_a_prepared_launch_is_the_ordinary_one_even_after_memory_ran_out(transcript):
    error, *calls, _, misaligned = transcript[1]
    assert "CUDA_ERROR_OUT_OF_MEMORY" in error
    assert "torch.cuda.empty_cache()" in error
    launches = [line for line in calls if line.startswith("launch")]
    assert len(launches) == 12
    assert launches[::2] == launches[1::2]
    assert int(misaligned.partition(": ")[2].split()[0]) % 16 == 0


ON_A_GPU = SimpleNamespace(is_cpu=False, is_cuda=True, device=torch.device("cuda:0"))


@pytest.fixture
def machine(monkeypatch):
    """An H100 with everything in place, until a test changes it."""
    facts = SimpleNamespace(arch=90, nvrtc=(13, 0), driver=13000)

    def nvrtc():
        if facts.nvrtc is None:
            raise ModuleNotFoundError("No module named 'cuda'")
        return facts.nvrtc

    api = SimpleNamespace(cuDriverGetVersion=lambda: (0, facts.driver))
    monkeypatch.setattr(driver, "gpu_of", lambda _: Gpu(facts.arch, 132))
    monkeypatch.setattr(driver, "_api", lambda: api)
    monkeypatch.setattr(driver, "obstacle", driver.obstacle.__wrapped__)
    monkeypatch.setattr(compiler, "version", nvrtc)
    monkeypatch.setattr(compiler, "architectures", lambda: [75, 80, 90])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "version", facts)
    facts.hip, facts.cuda = None, "12.8"
    dispatch._fall_back.cache_clear()
    return facts


def test_a_supported_gpu_gets_the_cuda_back_end(machine):
    assert dispatch.backend_for(ON_A_GPU) is cuda
    with pytest.raises(RuntimeError, match="tensor on cuda:0"), dispatch.backend("cpu"):
        dispatch.backend_for(ON_A_GPU)


@pytest.mark.parametrize(
    ("fact", "value", "reason"),
    [
        ("arch", 75, "need sm_80 or later, and cuda:0 is sm_75"),
        ("hip", "6.4", "no kernels for ROCm"),
        ("nvrtc", None, "No module named 'cuda'.*cuda12 extra"),
        ("nvrtc", (11, 8), "NVRTC 11.8 cannot compile"),
        ("arch", 120, "NVRTC 13.0 cannot compile its kernels for sm_120"),
        ("driver", 12080, "a CUDA 12 driver cannot load code from NVRTC 13.0"),
    ],
)
def test_otherwise_the_reference_runs_and_says_so_once(machine, fact, value, reason):
    setattr(machine, fact, value)
    with pytest.warns(UserWarning, match=f"slow reference back end.*{reason}"):
        assert dispatch.backend_for(ON_A_GPU) is reference
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert dispatch.backend_for(ON_A_GPU) is reference
    with pytest.raises(RuntimeError, match=reason), dispatch.backend("cuda"):
        dispatch.backend_for(ON_A_GPU)
