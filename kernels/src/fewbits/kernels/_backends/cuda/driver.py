"""Loads kernels into torch's context, and launches them on torch's current stream."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._internals import current_cuda_stream
from . import compiler
from .compiler import bindings, call, failure
from .launch import THREADS, Argument, Config, Gpu, Kernel, Launch
from .tuning import tuning_for

OLDEST_ARCH = 80
_OLDEST_NVRTC = 12, 6
_MAX_ARGUMENTS = 512  # of 8 bytes each, in the 4 KB that every driver allows


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    arch = 10 * properties.major + properties.minor
    return Gpu(arch, properties.multi_processor_count, tuning_for(properties.name))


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
    call(api.cuCtxPushCurrent, _context(index))
    mode = call(api.cuThreadExchangeStreamCaptureMode, relaxed)
    try:
        module = _module(index, kernel.file, config)
        function = call(api.cuModuleGetFunction, module, kernel.name.encode())
        limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(api.cuFuncSetAttribute, function, limit, shared_bytes)
    finally:
        call(api.cuThreadExchangeStreamCaptureMode, mode)
        call(api.cuCtxPopCurrent)
    return function


@functools.lru_cache(maxsize=256)
def _stream(handle: int) -> Any:
    return _api().CUstream(handle)


class _Parameters(threading.local):
    """Room for one launch's arguments, which the driver copies, and the address of each."""

    def __init__(self) -> None:
        self.values = (ctypes.c_int64 * _MAX_ARGUMENTS)()
        first = ctypes.addressof(self.values)
        self._table = (ctypes.c_int64 * _MAX_ARGUMENTS)(
            *range(first, first + 8 * _MAX_ARGUMENTS, 8)
        )
        self.address = ctypes.addressof(self._table)


_parameters = _Parameters()


def prepare(launch: Launch, device: torch.device, *arguments: Argument) -> Callable[..., None]:
    """A function that launches the kernel. It takes the arguments before these, as numbers."""
    api, (kernel, config, grid, shared_bytes), index = _api(), launch, device.index
    context, function = _context(index), _function(index, kernel, config, shared_bytes)
    push, pop, start = api.cuCtxPushCurrent, api.cuCtxPopCurrent, api.cuLaunchKernel
    values = [a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments]
    rest = struct.pack(f"{len(values)}q", *values)
    pack = struct.Struct(
        f"{kernel.pointers + kernel.integers - len(values)}q{len(rest)}s"
    ).pack_into

    def run(*first: int) -> None:
        pack(_parameters.values, 0, *first, rest)
        stream, table = _stream(current_cuda_stream(index)), _parameters.address
        # The tensors' device need not be the current one, and a new thread has no context at all.
        if status := push(context)[0]:
            raise failure(push, status)
        try:
            (status,) = start(function, grid, 1, 1, THREADS, 1, 1, shared_bytes, stream, table, 0)
        finally:
            pop()
        if status:
            raise failure(start, status)

    return run


def run(launch: Launch, device: torch.device, *arguments: Argument) -> None:
    prepare(launch, device, *arguments)()
