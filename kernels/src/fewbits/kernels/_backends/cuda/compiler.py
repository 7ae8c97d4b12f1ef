"""Compiles a source file for one config with NVRTC, which needs neither nvcc nor a driver."""

from __future__ import annotations

import functools
import importlib
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from . import cache
from .launch import Config

SOURCE_FOLDERS = Path(__file__).parent / "device", Path(__file__).parents[2] / "_include"
_SUFFIXES = ".cu", ".cuh", ".h"
# A contracted multiply-add would give other bits than the reference.
OPTIONS = "--std=c++17", "-default-device", "--fmad=false", "--prec-div=true", "--ftz=false"
# From here on, the conversions to 4 and 6 bits exist only in code for exactly one architecture.
_FIRST_SPECIFIC_ARCH = 100
# Without these, every call of an op that falls back would wait for the compiler to fail again.
_failures: dict[tuple[str, Config], str] = {}


class CompileError(RuntimeError):
    """NVRTC refused a source. The message holds its log."""


def bindings(name: str) -> Any:
    return importlib.import_module(f"cuda.bindings.{name}")


def call(function: Any, *arguments: Any) -> Any:
    """A function of cuda.bindings returns a status, which is zero on success, and its results."""
    status, *results = function(*arguments)
    if status != 0:
        raise failure(function, status)
    return results[0] if len(results) == 1 else tuple(results)


def failure(function: Any, status: Any) -> RuntimeError:
    message = f"fewbits: {function.__name__} failed with {status!r}."
    if getattr(status, "name", None) != "CUDA_ERROR_OUT_OF_MEMORY":
        return RuntimeError(message)
    return torch.OutOfMemoryError(
        f"{message} Kernels are loaded outside of torch's allocator. Free some GPU memory, call "
        "torch.cuda.empty_cache(), and try again."
    )


@functools.cache
def sources() -> dict[str, str]:
    """By file name, without the folder, which is also how the sources include each other."""
    paths = sorted(path for folder in SOURCE_FOLDERS for path in folder.rglob("*"))
    return {path.name: path.read_text("utf-8") for path in paths if path.suffix in _SUFFIXES}


def version() -> tuple[int, int]:
    major, minor = call(bindings("nvrtc").nvrtcVersion)
    return major, minor


def architectures() -> list[int]:
    return list(call(bindings("nvrtc").nvrtcGetSupportedArchs))


def options_for(config: Config) -> list[str]:
    words = ",".join(f"{word}u" for (word,) in struct.iter_unpack("=I", config.pack()))
    target = f"sm_{config.arch}{'a' if config.arch >= _FIRST_SPECIFIC_ARCH else ''}"
    return [*OPTIONS, f"--gpu-architecture={target}", f"-DFEWBITS_CONFIG={words}"]


def cubin(file: str, config: Config) -> bytes:
    if message := _failures.get((file, config)):
        raise CompileError(message)
    options = options_for(config)
    key = repr((file, sources(), options, version()))
    try:
        return cache.fetch(key, lambda: build(file, sources(), options))
    except CompileError as error:
        _failures[file, config] = str(error)
        raise


def build(file: str, texts: Mapping[str, str], options: Sequence[str]) -> bytes:
    nvrtc = bindings("nvrtc")
    names = [name.encode() for name in texts if name != file]
    headers = [text.encode() for name, text in texts.items() if name != file]
    source = texts[file].encode()
    program = call(nvrtc.nvrtcCreateProgram, source, file.encode(), len(names), headers, names)
    try:
        flags = [option.encode() for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status != 0:
            log = bytes(call(nvrtc.nvrtcGetProgramLogSize, program))
            call(nvrtc.nvrtcGetProgramLog, program, log)
            raise CompileError(
                f"fewbits: NVRTC {version()} could not compile {file} ({status!r}). "
                f"Under backend('reference') the op runs without it.\n"
                + log.rstrip(b"\0").decode(errors="replace")
            )
        binary = bytes(call(nvrtc.nvrtcGetCUBINSize, program))
        call(nvrtc.nvrtcGetCUBIN, program, binary)
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)
