"""Finds NVIDIA's headers and tools, and lists the kernels."""

import importlib.util
import os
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
