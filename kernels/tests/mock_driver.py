"""Builds and loads emulator/libcuda.cpp, which takes the place of NVIDIA's driver in a process."""

import ctypes
import dataclasses
import functools

import torch
from cuda_emulator import HERE
from cuda_tools import toolkit_file
from runner import build_with

from fewbits.kernels import BoundLinear, _bound_linear
from fewbits.kernels._backends.cuda import compiler, driver
from fewbits.kernels._backends.cuda.launch import Gpu


def build(folder):
    library, headers = folder / "libcuda.so.1", toolkit_file("include/cuda.h").parent
    flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-isystem", headers
    build_with("g++", *flags, HERE / "libcuda.cpp", "-o", library)
    return library


def load(path):
    """Returns a function that gives one of its settings. The CPU counts as GPU 0."""
    library, context = ctypes.CDLL(str(path)), driver._context
    torch._C._cuda_getCurrentRawStream = {None: 0, 0: 0, 1: 1 << 45}.get
    driver.gpu_of = lambda device: Gpu(90, 132)
    driver._context = functools.cache(lambda index: context(index or 0))
    # NVRTC itself asks more of a driver than the stand-in has.
    compiler.cubin = lambda file, config: b"\x7fELF"
    return functools.partial(ctypes.c_int.in_dll, library)


def bound_as_on_a_gpu(packed):
    bound, binding = BoundLinear(packed), _bound_linear._bind(packed, None)
    bound._binding = dataclasses.replace(binding, call=None, gpu=packed.codes.device)
    return bound
