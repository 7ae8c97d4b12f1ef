"""Finds NVIDIA's headers and tools, and lists the kernels."""

import importlib.util
import os
import re
import struct
import subprocess
from pathlib import Path

from fewbits.kernels._backends.cuda import launch

KERNELS = [value for value in vars(launch).values() if isinstance(value, launch.Kernel)]


def toolkit_file(name):
    """From NVIDIA's wheels, or None."""
    spec = importlib.util.find_spec("nvidia")
    roots = map(Path, spec.submodule_search_locations if spec else ())
    return next((path for root in roots for path in root.glob(f"cu*/{name}")), None)


def missing():
    """What this machine lacks to compile and inspect kernels, or None."""
    files = "bin/cuobjdump", "bin/nvdisasm", "include/cuda_fp4.h", "include/crt/host_defines.h"
    if all(map(toolkit_file, files)) and importlib.util.find_spec("cuda"):
        return None
    return "NVIDIA's tools and headers (the test-cuda extra)"


def cuobjdump(binary, folder, *options):
    path, tool = folder / "kernel.cubin", toolkit_file("bin/cuobjdump")
    path.write_bytes(binary)
    environment = os.environ | {"PATH": str(tool.parent)}
    return subprocess.check_output([tool, *options, path], text=True, env=environment)


def instructions_of(binary, name):
    """A kernel's machine code, which is one section of the ELF file."""
    (table,), (count, of_names) = (
        struct.unpack_from("Q", binary, 40),
        struct.unpack_from("2H", binary, 60),
    )
    sections = [struct.unpack_from("I20x2Q", binary, table + 64 * i) for i in range(count)]
    names, wanted = binary[sections[of_names][1] :], f".text.{name}\0".encode()
    return next(binary[at : at + size] for i, at, size in sections if names.startswith(wanted, i))


def disassemble(kernels, arch, folder):
    """A list of instructions for each kernel's code. nvdisasm is slow to start, so it runs once."""
    path, target = folder / "kernels.bin", f"SM{arch}{'a' if arch >= 100 else ''}"
    path.write_bytes(b"".join(kernels))
    text = subprocess.check_output([toolkit_file("bin/nvdisasm"), "-b", target, path], text=True)
    lines = iter(re.findall(r"^\s+/\*[0-9a-f]+\*/\s+(.*?) ?;", text, re.MULTILINE))
    listings = [[next(lines) for _ in range(len(code) // 16)] for code in kernels]
    assert next(lines, None) is None
    return listings
