"""Runs the CUDA sources on the CPU, under ASan and UBSan, for the real launcher."""

import platform
import shutil
import struct
from pathlib import Path

import cuda_tools
from cuda_tools import KERNELS, toolkit_file
from runner import Program, build_with, memory_of

from fewbits.kernels._backends.cuda import compiler
from fewbits.kernels._backends.cuda.launch import Gpu
from fewbits.kernels._backends.cuda.tuning import Tuning

HERE = Path(__file__).parent / "emulator"
# One multiprocessor makes small tensors take the strided loops and the large tiles, and that GPU
# never calls cuBLAS. The other has every hardware conversion.
ALWAYS_FUSED = Tuning(fused_tokens=1 << 30)
EMULATED_GPUS = {"sm_80": Gpu(80, 1, ALWAYS_FUSED), "sm_120": Gpu(120, 170)}
FLAGS = (
    *("-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", "-DFEWBITS_INLINE=inline"),
    *("-Wall", "-Wextra", "-Werror", "-Wno-parentheses", "-Wno-maybe-uninitialized"),
)
SANITIZE = "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


def missing():
    """What this machine lacks for the emulator, or None."""
    if platform.machine() != "x86_64" or not shutil.which("g++"):
        return "an x86 processor and g++"
    return cuda_tools.missing()


class Emulator(Program):
    def __init__(self, folder, sources=None, optimize="-O2", kernels=KERNELS):
        for name, text in (sources or compiler.sources()).items():
            (folder / name).write_text(text)
        lines = [f'#include "{file}"' for file in sorted({kernel.file for kernel in kernels})]
        names = " ".join(f"each({kernel.name})" for kernel in kernels)
        lines.append(f"#define FEWBITS_EACH_KERNEL(each) {names}\n")
        (folder / "kernels.inc").write_text("\n".join(lines))
        includes = "-I", folder, "-I", HERE, "-isystem", toolkit_file("include/cuda_fp4.h").parent
        arithmetic, program = folder / "arithmetic.o", folder / "emulator"
        build_with(
            "g++", optimize, *FLAGS, *includes, "-c", HERE / "arithmetic.cpp", "-o", arithmetic
        )
        build_with(
            "g++",
            optimize,
            *FLAGS,
            *SANITIZE,
            *includes,
            HERE / "main.cpp",
            arithmetic,
            "-o",
            program,
        )
        # AddressSanitizer's stand-in stacks do not follow the emulator's threads.
        options = "ASAN_OPTIONS=detect_stack_use_after_return=0:detect_leaks=0"
        super().__init__(["env", options, program], folder / "stderr")

    def run(self, launch, device, *arguments, tail=None):
        """With ``tail``, only the last thread block runs, and only so many last bytes travel."""
        message, views = [], []
        for text in launch.kernel.name.encode(), launch.config.pack():
            message += numbers(len(text)), text
        blocks = 1 if tail else launch.grid
        message.append(numbers(launch.grid, blocks, launch.shared_bytes, len(arguments)))
        for argument in arguments:
            if argument is None or isinstance(argument, int):
                message.append(numbers(argument is None, argument or 0, 0, 0))
                continue
            assert argument.is_contiguous()
            unsent = max(argument.nbytes - tail, 0) if tail else 0
            views.append(memoryview(memory_of(argument)).cast("B")[unsent:])
            message += numbers(True, argument.data_ptr() % 16, unsent, len(views[-1])), views[-1]
        self.exchange(message, views)


def numbers(*values):
    return struct.pack(f"={len(values)}q", *values)
