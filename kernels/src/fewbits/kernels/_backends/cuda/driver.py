"""Loads kernels into torch's context, and launches them on torch's current stream."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from ..._internals import current_cuda_stream
from . import compiler
from .compiler import bindings, call
from .launch import THREADS, Argument, Config, Gpu, Kernel, Launch

OLDEST_ARCH = 80
_OLDEST_NVRTC = 12, 6


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, or None."""
    if torch.version.hip:
        return "it has no kernels for ROCm"
    arch = gpu_of(device).arch
    if arch < OLDEST_ARCH:
        return f"its kernels need sm_{OLDEST_ARCH} or later, and {device} is sm_{arch}"
    extra = f"install fewbits-kernels with its cuda{str(torch.version.cuda).split('.')[0]} extra"
    try:
        version, known = compiler.version(), compiler.architectures()
        driver_major = call(_api().cuDriverGetVersion) // 1000
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC did not load through cuda.bindings ({error}); {extra}"
    nvrtc = "NVRTC {}.{}".format(*version)
    if version < _OLDEST_NVRTC or arch not in known:
        return f"{nvrtc} cannot compile its kernels for sm_{arch}; install a newer build of torch"
    if driver_major < version[0]:
        return f"a CUDA {driver_major} driver cannot load code from {nvrtc}; {extra}"
    return None


@functools.cache
def _api() -> Any:
    return bindings("driver")


@functools.cache
def _context(index: int) -> Any:
    """The primary context, which is the one that torch uses."""
    api = _api()
    call(api.cuInit, 0)
    return call(api.cuDevicePrimaryCtxRetain, call(api.cuDeviceGet, index))


# Modules are never unloaded, because a captured graph may still launch their kernels.
@functools.cache
def _module(index: int, file: str, config: Config) -> Any:
    return call(_api().cuModuleLoadData, compiler.cubin(file, config))


@functools.cache
def _function(index: int, kernel: Kernel, config: Config, shared_bytes: int) -> Any:
    api = _api()
    # The first use may come while a graph is being captured, which forbids much of the driver.
    relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = call(api.cuThreadExchangeStreamCaptureMode, relaxed)
    try:
        module = _module(index, kernel.file, config)
        function = call(api.cuModuleGetFunction, module, kernel.name.encode())
        limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(api.cuFuncSetAttribute, function, limit, shared_bytes)
    finally:
        call(api.cuThreadExchangeStreamCaptureMode, mode)
    return function


@functools.cache
def _struct_of(words: int) -> type[ctypes.Structure]:
    return type("Words", (ctypes.Structure,), {"_fields_": [("words", ctypes.c_int64 * words)]})


def _parameters(kernel: Kernel, values: tuple[int, ...]) -> tuple[Any, Any]:
    if kernel.in_struct:
        return (_struct_of(len(values))(values),), (None,)
    return values, kernel.parameter_types


def run(launch: Launch, device: torch.device, *arguments: Argument) -> None:
    api, (kernel, config, grid, shared_bytes) = _api(), launch
    values = tuple(a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments)
    stream = api.CUstream(current_cuda_stream(device.index))
    # The tensors' device need not be the current one, and a new thread has no context at all.
    call(api.cuCtxPushCurrent, _context(device.index))
    try:
        function = _function(device.index, kernel, config, shared_bytes)
        shape = grid, 1, 1, THREADS, 1, 1, shared_bytes
        call(api.cuLaunchKernel, function, *shape, stream, _parameters(kernel, values), 0)
    finally:
        call(api.cuCtxPopCurrent)
