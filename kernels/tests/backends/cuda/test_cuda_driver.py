"""The launcher's calls, through the real cuda.bindings, to a stand-in for the driver."""

import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from cuda_emulator import HERE
from cuda_tools import toolkit_file
from runner import build_with

from fewbits.kernels import E4M3
from fewbits.kernels._backends import cuda, dispatch, reference
from fewbits.kernels._backends.cuda import compiler, driver
from fewbits.kernels._backends.cuda.launch import Config, Gpu
from fewbits.kernels._backends.structs import describe_format

LAUNCHES = """
import ctypes, sys, threading
ctypes.CDLL(sys.argv[1])
import torch
from fewbits.kernels import E4M3
from fewbits.kernels._backends.cuda import driver
from fewbits.kernels._backends.cuda.launch import DECODE_VALUES, Gpu, Config, Launch
from fewbits.kernels._backends.structs import describe_format

def say(*words):
    ctypes.CDLL(None).fflush(None)
    print(*words, flush=True)

streams = {0: 0, 1: 1 << 45}
torch._C._cuda_getCurrentRawStream = streams.get
driver.gpu_of = lambda device: Gpu(90, 132)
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
"""


@pytest.mark.cuda_tools
def test_each_device_and_thread_gets_its_context_stream_and_arguments(tmp_path, monkeypatch):
    library, headers = tmp_path / "libcuda.so.1", toolkit_file("include/cuda.h").parent
    flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-isystem", headers
    build_with("g++", *flags, HERE / "libcuda.cpp", "-o", library)
    # NVRTC itself asks more of a driver than the stand-in has, so the child must find this entry.
    monkeypatch.setenv("FEWBITS_CACHE_DIR", str(tmp_path))
    compiler.cubin("elementwise.cu", Config(describe_format(E4M3), 90, torch.float32, True))
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", LAUNCHES, library]
    obstacle, x, *calls = subprocess.check_output(command, text=True, env=environment).splitlines()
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
    assert len(list(tmp_path.glob("*.cubin"))) == 1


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
