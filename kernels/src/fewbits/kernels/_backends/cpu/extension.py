"""Loads the extension and chooses its instruction set and thread pool."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import importlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

from ..._internals import TORCH_LIBRARY

ISA_VARIABLE = "FEWBITS_CPU_ISA"


class Isa(enum.IntEnum):
    """As in csrc/runtime/api.h."""

    SCALAR = 0
    NEON = 1
    NEON_DOT = 2
    AVX2 = 3
    AVX512 = 4
    AVX512_VNNI = 5
    AVX512_BF16 = 6


_ALLOWED = {
    "scalar": (Isa.SCALAR,),
    "neon": (Isa.SCALAR, Isa.NEON, Isa.NEON_DOT),
    "avx2": (Isa.SCALAR, Isa.AVX2),
    "avx512": (Isa.SCALAR, Isa.AVX2, Isa.AVX512, Isa.AVX512_VNNI, Isa.AVX512_BF16),
}


@dataclass
class NativeLibrary:
    module: ModuleType
    supported: tuple[Isa, ...]
    isa: Isa
    threaded: bool


def choose_isa(supported: tuple[Isa, ...], cap: str) -> Isa:
    """The best supported instruction set within the cap, which may be empty."""
    cap = cap.strip().lower()
    if cap and cap not in _ALLOWED:
        raise ValueError(f"{ISA_VARIABLE} must be one of {', '.join(_ALLOWED)}, not {cap!r}.")
    return max(isa for isa in supported if not cap or isa in _ALLOWED[cap])


def _torch_team_launcher() -> int | None:
    """The address of GOMP_parallel in the OpenMP runtime that torch itself has loaded."""
    try:
        function = ctypes.CDLL(TORCH_LIBRARY).GOMP_parallel
    except (OSError, AttributeError):
        return None
    return ctypes.cast(function, ctypes.c_void_p).value


@functools.cache
def load() -> NativeLibrary | str:
    """The library, or the reason that there is none."""
    try:
        module = importlib.import_module("fewbits.kernels._native")
    except ModuleNotFoundError:
        return (
            "fewbits-kernels was installed without its C++ extension (reinstall it with GCC 11+ or "
            "clang 14+ present; FEWBITS_REQUIRE_NATIVE=1 shows why a build fails)"
        )
    except ImportError as error:
        return f"the C++ extension of fewbits-kernels did not load ({error})"
    supported = tuple(isa for isa in Isa if module.supports(isa))
    isa = choose_isa(supported, os.environ.get(ISA_VARIABLE, ""))
    launcher = _torch_team_launcher()
    if launcher is not None:
        module.set_team_launcher(launcher)
    return NativeLibrary(module, supported, isa, threaded=launcher is not None)


@contextlib.contextmanager
def using(isa: Isa) -> Iterator[None]:
    """Within the block, every thread's calls use this instruction set, whatever the cap."""
    library = load()
    assert not isinstance(library, str)
    previous, library.isa = library.isa, isa
    try:
        yield
    finally:
        library.isa = previous
